-- Admits a call if all its limits and pauses allow it. Mirrors budget/take.rs, and adds what only
-- several nodes need: turns, and shares.

local Take = {}

local now = Batch.now

-- `Take` in wire.rs.
function Take.read(given)
    local claims = given[1]
    for index = 1, #claims do
        claims[index] = Limits.claim(claims[index])
    end
    return {
        claims = claims,
        pause_scopes = given[2],
        gap = given[3],
        reach = given[4],
        max_scopes = given[5],
        spends = given[6],
        max_wait = given[7],
    }
end

local NO_PAUSES = {}

-- The states of the take's pauses by index, and those that block it.
local function read_pauses(take)
    if Table.is_empty("pauses") then
        return NO_PAUSES, NO_PAUSES
    end
    local states, blocks = {}, {}
    for index, scope in ipairs(take.pause_scopes) do
        states[index] = Pause.read(scope)
        local block = states[index] and Pause.block(states[index], take.gap)
        blocks[#blocks + 1] = block and { index - 1, block }
    end
    return states, blocks
end

local function grant(take, meters, pauses)
    local charges, recoveries, scopes = {}, {}, {}
    for index, state in pairs(pauses) do
        local recovery = Pause.admit(state, take.gap)
        if recovery then
            table.insert(recoveries, { index - 1, recovery })
            Pause.save(take.pause_scopes[index], state)
        end
    end
    for index, meter in ipairs(meters) do
        local charge = Meter.take(meter, take.claims[index], take.reach)
        charges[index] = { charge.at, charge["end"], charge.reserved, charge.shared, charge.in_flight_until }
        scopes[index] = meter.scope
        Turns.leave(meter)
        -- At once, so that the run's later operations count it against `max_scopes`.
        if not meter.kept then
            Partition.add_to_index(meter)
        end
    end
    return { charges, recoveries }, scopes
end

-- For a call that could go. Returns the index and the wait of a claim that must leave its units to
-- another node's calls, or else whether nodes must first confirm what they have heard.
local function check_shares(take, meters)
    local is_unconfirmed = false
    for index, claim in ipairs(take.claims) do
        local limit, found = claim.limit, nil
        if limit.enforce and claim.cost > 0 and limit.kind == "concurrency" then
            found = Allotments.check(meters[index], claim)
        elseif limit.enforce and claim.cost > 0 and limit.slack then
            found = Shares.check(meters[index], claim)
        end
        if type(found) == "table" then
            return index, found
        end
        is_unconfirmed = is_unconfirmed or found ~= nil
    end
    return nil, nil, is_unconfirmed
end

-- Unless the take `spends`, it only looks. With `ahead`, a call whose units of a rate come back that
-- soon is admitted now. The second result is then how long it must wait for them.
function Take.run(take, ahead)
    local claims, meters = take.claims, {}
    for index, claim in ipairs(claims) do
        meters[index] = Partition.meter_for(claim, take.max_scopes)
        if claim.keep_shape and meters[index].limit.shape ~= claim.limit.shape then
            return { other_limit = { index - 1, meters[index].limit.text } }
        end
    end

    local pauses, blocks = read_pauses(take)
    local limits, since, longest, blocker, delay = {}, Turns.since(meters), nil, nil, 0
    for index, claim in ipairs(claims) do
        local meter = meters[index]
        Meter.advance(meter, claim)
        if now >= Nodes.all_live_until and claim.limit.enforce then
            meter.for_silent, meter.for_silent_until = Shares.for_silent(meter, claim)
        end
        local wait, observed = Meter.wait(meter, claim)
        if wait and ahead and InOrder.is_due(meter, claim, wait, ahead) then
            delay, wait = math.max(delay, wait.span), nil
        end
        if take.spends and not wait and meter.places then
            wait = Turns.wait(meter, claim, since)
        end
        -- `LimitStatus`, whose first two fields are set below.
        limits[index] = { 0, 0, wait, wait and observed }
        if wait and claim.limit.enforce and not Meter.is_longer(longest, wait) then
            longest, blocker = wait, index
        end
    end

    if take.spends and not blocker and #blocks == 0 and Nodes.count > 1 then
        local is_unconfirmed
        blocker, longest, is_unconfirmed = check_shares(take, meters)
        if is_unconfirmed then
            return "unconfirmed"
        elseif blocker then
            limits[blocker][3] = longest
        end
    end

    local taken, scopes
    if take.spends and not blocker and #blocks == 0 then
        taken, scopes = grant(take, meters, pauses)
    elseif take.max_wait then
        for _, meter in ipairs(meters) do
            Turns.leave(meter)
        end
        if blocker then
            -- A call that is paused as well wants to be woken, but nothing is kept for it.
            Turns.join(meters[blocker], claims[blocker], longest, since, #blocks == 0 and take.max_wait or 0)
        end
    end
    for index, status in ipairs(limits) do
        status[1], status[2] = Meter.remaining(meters[index], claims[index])
    end
    local availability = { limits, blocks }
    if taken then
        return { granted = { now, availability, taken, scopes } }, delay
    end
    return { blocked = availability }, 0
end

return Take
