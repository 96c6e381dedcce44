-- Runs a node's steps for one provider in order, and returns the result of each.
-- `Step` in wire.rs describes them.

local steps = {}

-- A write-back that is repeated later than this counts twice.
local REPEAT_SECONDS = 600

local function grant(step, meters, gates, result)
    result.granted, result.passes, result.holds, result.scopes = Batch.now, {}, {}, {}
    for at, gate in pairs(gates) do
        local pass = Gate.admit(gate, step.gap)
        if pass then
            table.insert(result.passes, { at - 1, pass })
            Gate.save(step.gates[at], gate)
        end
    end
    for at, meter in ipairs(meters) do
        result.holds[at] = Meter.take(meter, step.claims[at], step.reach, step.lease)
        result.scopes[at] = meter.scope
        Turns.leave(meter)
        -- At once, so that the run's later steps count it against `max_scopes`.
        if not meter.kept then
            Book.enlist(meter)
        end
    end
end

-- Without a lease's name this only looks.
function steps.take(step)
    local meters = {}
    for at, claim in ipairs(step.claims) do
        meters[at] = Book.meter_for(claim, step.max_scopes)
        if claim.keep_shape and meters[at].limit.shape ~= claim.limit.shape then
            return { standings = {}, stops = {}, in_force = { at - 1, meters[at].limit } }
        end
    end

    local result, gates = { standings = {}, stops = {} }, {}
    for at, scope in ipairs(step.gates) do
        gates[at] = Gate.read(scope)
        local stop = gates[at] and Gate.stop(gates[at], step.gap)
        result.stops[#result.stops + 1] = stop and { at - 1, stop }
    end
    local since, longest, blocker = Turns.since(meters), nil, nil
    for at, claim in ipairs(step.claims) do
        Meter.advance(meters[at], claim)
        local wait = Meter.wait(meters[at], claim)
        if step.lease and not wait then
            wait = Turns.wait(meters[at], claim, since)
        end
        result.standings[at] = { wait = wait }
        if wait and claim.limit.enforce and not Meter.is_longer(longest, wait) then
            longest, blocker = wait, at
        end
    end

    if step.lease and not blocker and #result.stops == 0 then
        grant(step, meters, gates, result)
    elseif step.patience then
        for _, meter in ipairs(meters) do
            Turns.leave(meter)
        end
        if blocker then
            -- A call that is paused as well wants to be woken, but holds nothing.
            local patience = #result.stops == 0 and step.patience or 0
            Turns.join(meters[blocker], step.claims[blocker], longest, since, patience)
        end
    end
    for at, standing in ipairs(result.standings) do
        standing.remaining, standing.reset = Meter.remaining(meters[at], step.claims[at])
    end
    return result
end

-- The claim's meter, unless its limit has since become of another shape.
local function reopen(claim)
    local meter = Book.open(claim.limit, claim.scope)
    if meter.limit.shape == claim.limit.shape then
        Meter.advance(meter, claim)
        return meter
    end
end

function steps.revise(step)
    local meter = reopen(step.claim)
    if meter then
        Meter.revise(meter, step.claim, step.change, step.lease)
        Turns.wake(meter, step.change)
    end
end

function steps.renew(step)
    local meter = reopen(step.claim)
    if meter then
        Meter.lease(meter, step.claim, step.hold, step.lease)
    end
end

function steps.order(step)
    local gate = Gate.read(step.scope) or {}
    Gate.apply(gate, step.order)
    Gate.save(step.scope, gate)
    Batch.publish("gate", { scope = step.scope, gate = gate })
    return gate
end

local function is_repeat(step)
    local key = Batch.key("written", Batch.node, step.round, step.limit.name, step.scope)
    return not redis.call("SET", key, 1, "NX", "EX", REPEAT_SECONDS)
end

function steps.write_back(step)
    if step.round and is_repeat(step) then
        return
    end
    local meter = Book.open(step.limit, step.scope)
    Meter.advance(meter, { limit = meter.limit })
    local used, most = Usage.total(Meter.usage(meter)), math.huge
    if meter.limit.kind == "concurrency" then
        return
    elseif step.known_at then
        -- Only what the store has lost.
        if (meter.told_at or 0) >= step.known_at then
            return
        end
        most = -used
        for _, entry in ipairs(step.entries) do
            most = most + entry[3]
        end
        meter.untold = math.huge
    elseif meter.limit.kind == "bucket" then
        most = meter.limit.capacity - used
    end
    for at = #step.entries, 1, -1 do
        local ends, lane, amount = unpack(step.entries[at])
        amount = math.max(math.min(amount, most), 0)
        Meter.record(meter, ends, lane, amount)
        most, meter.untold = most - amount, meter.untold + amount
    end
end

function steps.notices(step)
    return Notice.page(step.cursor)
end

local function by_scope(scopes, cursor, read)
    local items = {}
    for _, scope in ipairs(scopes) do
        local item = read(scope)
        items[#items + 1] = item and { scope, item }
    end
    return { items = items, next = cursor }
end

function steps.gates(step)
    local scopes, cursor = Batch.page(Batch.key("gates"), step.cursor)
    return by_scope(scopes, cursor, Gate.read)
end

function steps.meters(step)
    local scopes, cursor = step.only, "0"
    if not scopes then
        scopes, cursor = Batch.page(Book.index(step.limit), step.cursor)
    end
    return by_scope(scopes, cursor, function(scope)
        local meter = Book.current(step.limit, scope)
        return meter and Meter.export(meter)
    end)
end

-- The node has given up on these steps, and has gone on without them.
if Batch.now > Batch.expires then
    return redis.error_reply("LATE the request took too long to arrive")
end
if Batch.roster and redis.call("HEXISTS", Batch.roster, Batch.node) == 0 then
    return redis.error_reply("LOST this node's last report is gone")
end
local results = {}
for at = 2, #ARGV do
    local step = cmsgpack.unpack(ARGV[at])
    results[at - 1] = cmsgpack.pack(steps[step.step](step) or false)
end
Book.save()
return results
