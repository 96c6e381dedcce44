-- The operations that no ordinary call needs.

local operations = {}

-- A write-back that is repeated later than this counts twice.
local REPEAT_SPAN = 600e6

function operations.hold(args)
    local claim = Limits.claim(args.claim)
    local stored = Partition.current(claim.limit.table, claim.scope)
    -- A slot that was carried into another kind of limit is not counted a second time.
    if stored and stored.limit.kind ~= "concurrency" then
        return
    end
    local meter = Meter.advanced(Partition.open(claim.limit, claim.scope))
    if not (Batch.has_joined and meter.carried) then
        Slots.declare(meter, args.held)
        meter.declared_until = not Batch.has_joined and Batch.after(Meter.LEAST_HOLD) or meter.declared_until
    end
end

function operations.change_limit(args)
    local claim = Limits.claim(args.claim)
    local meter = Partition.find(claim.limit.table, claim.scope)
    if meter then
        Meter.advance(Meter.advanced(meter), claim)
        Turns.wake_all(meter)
    end
end

function operations.clear_provider_counts(args)
    for _, scope in ipairs(args.scopes) do
        local meter = Partition.find(Limits.table(args.limit), scope)
        if meter and Meter.advanced(meter).watch then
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
    Batch.publish("pause", { scope = scope, pause = state })
    return state
end

function operations.update_pause(args)
    return change_pause(args.scope, Pause.apply, args.update)
end

function operations.merge_pause(args)
    change_pause(args.scope, Pause.merge, args.state)
end

function operations.ask_to_confirm()
    Nodes.ask_to_confirm(true)
    return Nodes.stamp()
end

local function is_repeat(round, limit, scope)
    local field = table.concat({ Batch.node, round, limit.name, scope }, ":")
    if Table.get("written", field) then
        return true
    end
    Table.set("written", field, "")
    Table.keep("written", field, Batch.after(REPEAT_SPAN))
    return false
end

-- What the meter had when Redis came back from the failure at `failed`. Nodes return one by one, and
-- what the first write back must not hide from a later one that notices are missing.
local function return_of(meter, failed)
    if not meter.returned or meter.returned.at < failed then
        meter.returned = { at = Nodes.stamp(), told_at = meter.told_at or 0, written = 0 }
    end
    return meter.returned
end

function operations.write_back(args)
    local limit = Limits.read(args.limit)
    if args.round and is_repeat(args.round, limit, args.scope) then
        return
    end
    local meter = Meter.advanced(Partition.open(limit, args.scope))
    -- Spend that was counted under another shape than the meter's counts as just spent.
    local reshaped = meter.limit.shape ~= limit.shape
    local least_end = reshaped and Meter.own_end_of(meter, nil, Batch.now) or 0
    local used, most = Usage.total(Meter.usage(meter)), math.huge
    local returned = return_of(meter, args.failed)
    if meter.limit.kind == "concurrency" then
        return
    elseif args.known_at then
        -- Only what the store has lost.
        if args.known_at <= returned.told_at or args.known_at >= returned.at then
            return
        end
        most, returned.told_at = -math.max(used - returned.written, 0), args.known_at
        for _, entry in ipairs(args.entries) do
            most = most + entry[3]
        end
        meter.untold = math.huge
    elseif meter.limit.kind == "bucket" and not reshaped then
        most = math.max(meter.limit.capacity - used, args.own)
    end
    for index = #args.entries, 1, -1 do
        local ends, reserve_id, amount = unpack(args.entries[index])
        amount = math.max(math.min(amount, most), 0)
        Meter.record(meter, math.max(ends, least_end), reserve_id, amount)
        most, meter.untold = most - amount, meter.untold + amount
        returned.written = returned.written + (args.known_at and 0 or amount)
    end
end

function operations.notices(args)
    return Notice.page(args.cursor, args.limit)
end

function operations.pauses(args)
    return Table.page("pauses", args.cursor, 100, function(scope)
        local state = Pause.read(scope)
        return state and { scope, state }
    end)
end

function operations.meters(args)
    local name = Limits.table(args.limit)
    local function read(scope)
        local meter = Partition.current(name, scope)
        return meter and { scope, Meter.export(meter) }
    end
    if not args.only then
        return Table.page(name, args.cursor, 100, read)
    end
    local items = {}
    for _, scope in ipairs(args.only) do
        items[#items + 1] = read(scope)
    end
    return { items = items, next = "0" }
end

function operations.scopes(args)
    return Table.page(Limits.table(args.limit), args.cursor, 500, function(scope)
        return scope
    end)
end

function operations.nothing() end

return operations
