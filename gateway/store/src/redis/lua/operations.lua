-- Runs a node's operations for one partition in order, and returns the result of each.
-- `Operation` in wire.rs describes them.

local operations = {}

-- A write-back that is repeated later than this counts twice.
local REPEAT_SECONDS = 600

local function grant(args, meters, pauses, availability)
    local taken, scopes = { charges = {}, recoveries = {} }, {}
    for index, state in pairs(pauses) do
        local recovery = Pause.admit(state, args.gap)
        if recovery then
            table.insert(taken.recoveries, { index - 1, recovery })
            Pause.save(args.pause_scopes[index], state)
        end
    end
    for index, meter in ipairs(meters) do
        taken.charges[index] = Meter.take(meter, args.claims[index], args.reach, args.lease)
        scopes[index] = meter.scope
        Turns.leave(meter)
        -- At once, so that the run's later operations count it against `max_scopes`.
        if not meter.kept then
            Partition.add_to_index(meter)
        end
    end
    return { at = Batch.now, availability = availability, taken = taken, scopes = scopes }
end

-- Mirrors budget/take.rs, and adds turns between nodes. Without a lease's name it spends nothing.
-- With `ahead`, a call whose units of a rate come back that soon is admitted now. The second result
-- is then how long it must wait for them.
function operations.take(args, ahead)
    local meters = {}
    for index, claim in ipairs(args.claims) do
        meters[index] = Partition.meter_for(claim, args.max_scopes)
        if claim.keep_shape and meters[index].limit.shape ~= claim.limit.shape then
            return { other_limit = { index - 1, meters[index].limit } }
        end
    end

    local pauses, blocks, limits = {}, {}, {}
    for index, scope in ipairs(args.pause_scopes) do
        pauses[index] = Pause.read(scope)
        local block = pauses[index] and Pause.block(pauses[index], args.gap)
        blocks[#blocks + 1] = block and { index - 1, block }
    end
    local since, longest, blocker, delay = Turns.since(meters), nil, nil, 0
    for index, claim in ipairs(args.claims) do
        Meter.advance(meters[index], claim)
        local wait, observed = Meter.wait(meters[index], claim)
        if wait and ahead and InOrder.is_due(meters[index], claim, wait, ahead) then
            delay, wait = math.max(delay, wait.span), nil
        end
        if args.lease and not wait then
            wait = Turns.wait(meters[index], claim, since)
        end
        limits[index] = { wait = wait, observed = observed }
        if wait and claim.limit.enforce and not Meter.is_longer(longest, wait) then
            longest, blocker = wait, index
        end
    end

    local availability, granted = { limits = limits, pauses = blocks }, nil
    if args.lease and not blocker and #blocks == 0 then
        granted = grant(args, meters, pauses, availability)
    elseif args.max_wait then
        for _, meter in ipairs(meters) do
            Turns.leave(meter)
        end
        if blocker then
            -- A call that is paused as well wants to be woken, but nothing is kept for it.
            local max_wait = #blocks == 0 and args.max_wait or 0
            Turns.join(meters[blocker], args.claims[blocker], longest, since, max_wait)
        end
    end
    for index, status in ipairs(limits) do
        status.remaining, status.reset = Meter.remaining(meters[index], args.claims[index])
    end
    return granted and { granted = granted } or { blocked = availability }, granted and delay or 0
end

function operations.take_in_order(args)
    return InOrder.run(args.takes, args.round_trip, operations.take)
end

-- Brings a meter up to the present under its own limit, which may be newer than a call's.
local function advanced(meter)
    Meter.advance(meter, { limit = meter.limit })
    return meter
end

function operations.revise(args)
    local meter = advanced(Partition.open((args.current or args.claim).limit, args.claim.scope))
    Correction.apply(meter, args)
    Turns.wake(meter, args.correction)
end

function operations.renew(args)
    local meter = advanced(Partition.open(args.claim.limit, args.claim.scope))
    if meter.limit.kind == "concurrency" then
        Meter.lease(meter, args.claim, args.charge, args.lease)
    end
end

function operations.change_limit(args)
    local meter = Partition.find(args.claim.limit.name, args.claim.scope)
    if meter then
        Meter.advance(advanced(meter), args.claim)
        Turns.wake_all(meter)
    end
end

function operations.clear_provider_counts(args)
    for _, scope in ipairs(args.scopes) do
        local meter = Partition.find(args.limit, scope)
        if meter and advanced(meter).watch then
            Meter.clear_provider_count(meter)
            Turns.wake_all(meter)
        end
    end
end

operations.save_learned = Learned.save
operations.delete_learned = Learned.delete
operations.learned = Learned.page

local function change_pause(scope, change, argument)
    local state = Pause.read(scope) or {}
    change(state, argument)
    Pause.save(scope, state)
    Batch.publish("gate", { scope = scope, gate = state })
    return state
end

function operations.update_pause(args)
    return change_pause(args.scope, Pause.apply, args.update)
end

function operations.merge_pause(args)
    change_pause(args.scope, Pause.merge, args.state)
end

local function is_repeat(args)
    local key = Batch.key("written", Batch.node, args.round, args.limit.name, args.scope)
    return not redis.call("SET", key, 1, "NX", "EX", REPEAT_SECONDS)
end

function operations.write_back(args)
    if args.round and is_repeat(args) then
        return
    end
    local meter = advanced(Partition.open(args.limit, args.scope))
    -- Spend that was counted under another shape than the meter's counts as just spent.
    local reshaped = meter.limit.shape ~= args.limit.shape
    local least_end = reshaped and Meter.own_end_of(meter, nil, Batch.now) or 0
    local used, most = Usage.total(Meter.usage(meter)), math.huge
    if meter.limit.kind == "concurrency" then
        return
    elseif args.known_at then
        -- Only what the store has lost.
        if (meter.told_at or 0) >= args.known_at then
            return
        end
        most = -used
        for _, entry in ipairs(args.entries) do
            most = most + entry[3]
        end
        meter.untold = math.huge
    elseif meter.limit.kind == "bucket" and not reshaped then
        most = meter.limit.capacity - used
    end
    for index = #args.entries, 1, -1 do
        local ends, reserve_id, amount = unpack(args.entries[index])
        amount = math.max(math.min(amount, most), 0)
        Meter.record(meter, math.max(ends, least_end), reserve_id, amount)
        most, meter.untold = most - amount, meter.untold + amount
    end
end

function operations.notices(args)
    return Notice.page(args.cursor)
end

function operations.pauses(args)
    return Batch.page(Batch.key("gates"), args.cursor, function(scope)
        local state = Pause.read(scope)
        return state and { scope, state }
    end)
end

function operations.meters(args)
    local function read(scope)
        local meter = Partition.current(args.limit, scope)
        return meter and { scope, Meter.export(meter) }
    end
    if not args.only then
        return Batch.page(Partition.index(args.limit), args.cursor, read)
    end
    local items = {}
    for _, scope in ipairs(args.only) do
        items[#items + 1] = read(scope)
    end
    return { items = items, next = "0" }
end

function operations.scopes(args)
    local page, items = redis.call("ZSCAN", Partition.index(args.limit), args.cursor, "COUNT", 500), {}
    for i = 1, #page[2], 2 do
        -- A scope stays in the index for a while after its meter has expired.
        if tonumber(page[2][i + 1]) > Batch.now then
            items[#items + 1] = page[2][i]
        end
    end
    return { items = items, next = page[1] }
end

-- The node has given up on these operations, and has gone on without them.
if Batch.now > Batch.expires then
    return redis.error_reply("LATE the request took too long to arrive")
end
if Batch.nodes_key and redis.call("HEXISTS", Batch.nodes_key, Batch.node) == 0 then
    return redis.error_reply("LOST this node's last report is gone")
end
local results = {}
for index = 2, #ARGV do
    local args = cmsgpack.unpack(ARGV[index])
    results[index - 1] = cmsgpack.pack(operations[args.operation](args) or false)
end
Partition.save()
return results
