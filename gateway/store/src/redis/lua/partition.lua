-- One partition's meters. Each is read once in a run, and written once at its end.
--
-- A stored meter is a row of MessagePack values: its limit, `kept`, `untold`, the five that its log
-- stores, and a table of whatever other fields it has.

local Partition = {}

local OVERFLOW = "overflow"
-- A meter is kept for longer once it would end within this long of the time that it is kept until.
local LEAST_SPARE = 1e6
-- How long after a failure of Redis nodes may still be coming back.
local REMEMBER_RETURN = 60e6
local IS_OPTIONAL = {
    next_turn = true, deficit = true, carried = true, watch = true, places = true, wanted_until = true,
    told_at = true, told_seen = true, told = true, forecast = true, holders = true, version = true,
    declared_until = true, allotted = true, restored_at = true, returned = true,
}
local now = Batch.now

-- By table and scope. False for a scope that has no meter.
local opened = {}

local function decode(name, scope, stored)
    local text, kept, untold, usage, first, last, tail, starts, others = cmsgpack.unpack(stored)
    local meter = {
        limit = Limits.read(text),
        scope = scope,
        kept = kept,
        untold = untold,
        log = Log.from_stored(name, Meter.log_name(scope), usage, first, last, tail, starts),
    }
    for field, value in pairs(others) do
        meter[field] = value
    end
    if meter.watch then
        meter.watch.flying = Log.from_stored(name, Meter.flying_name(scope), unpack(meter.watch.flying))
    end
    return meter
end

local function encode(meter)
    local others = {}
    for field, value in pairs(meter) do
        if IS_OPTIONAL[field] then
            others[field] = value
        end
    end
    if meter.watch then
        meter.watch.flying = { Log.save(meter.watch.flying) }
    end
    local usage, first, last, tail, starts = Log.save(meter.log)
    return cmsgpack.pack(meter.limit.text, meter.kept, meter.untold, usage, first, last, tail, starts, others)
end

local function delete_pages(name, scope)
    local stored = Table.get(name, scope)
    if stored then
        Meter.delete_pages(decode(name, scope, stored))
    end
end

-- For reading only: the meter is not saved at the end of the run.
function Partition.current(name, scope)
    local meter = opened[name] and opened[name][scope]
    if meter ~= nil then
        return meter or nil
    end
    local stored = Table.get(name, scope)
    meter = stored and decode(name, scope, stored)
    if meter and meter.kept <= now then
        Meter.delete_pages(meter)
        return nil
    end
    return meter
end

-- Nil if the scope has no meter in the table `name`.
function Partition.find(name, scope)
    local meter = Partition.current(name, scope)
    opened[name] = opened[name] or {}
    opened[name][scope] = meter or false
    return meter
end

function Partition.open(limit, scope)
    local meter = Partition.find(limit.table, scope)
    if not meter then
        meter = Meter.new(limit, scope)
        opened[limit.table][scope] = meter
    end
    return meter
end

-- Lists a meter that is not empty among its limit's scopes. Returns from when it is empty.
function Partition.add_to_index(meter)
    local idle_at = Meter.idle_at(meter)
    if idle_at > now and idle_at + LEAST_SPARE > (meter.kept or 0) then
        meter.kept = Table.keep(meter.limit.table, meter.scope, idle_at, delete_pages)
    end
    return idle_at
end

-- A new scope that may have been spending from the overflow starts with all of that spend.
local function inherit(meter, overflow)
    meter.limit, meter.next_turn, meter.untold = overflow.limit, overflow.next_turn, math.huge
    meter.log = Log.copy(overflow.log, meter.log.name)
    local deficit = overflow.deficit
    meter.deficit = deficit and { lanes = Usage.copy(deficit.lanes), at = deficit.at }
    meter.carried = overflow.carried and Usage.copy(overflow.carried)
    local count = overflow.watch
    meter.watch = count and {
        flying = Log.copy(count.flying, Meter.flying_name(meter.scope)),
        seen = count.seen and Usage.copy(count.seen),
        others = count.others and Usage.copy(count.others),
    }
end

-- The claim's own meter, or the one that the scopes past `max_scopes` share.
function Partition.meter_for(claim, max_scopes)
    local limit = claim.limit
    local meter = Partition.find(limit.table, claim.scope)
    if meter or claim.listed then
        return meter or Partition.open(limit, claim.scope)
    end
    local overflow = Partition.find(limit.table, OVERFLOW)
    local in_use = overflow and Meter.idle_at(overflow) > now
    -- No call would give back copied concurrency slots, so the scope stays in the overflow.
    if Table.count(limit.table) >= max_scopes or (in_use and limit.kind == "concurrency") then
        return Partition.open(limit, OVERFLOW)
    end
    meter = Partition.open(limit, claim.scope)
    if in_use then
        inherit(meter, overflow)
    end
    return meter
end

-- Returns what to store, or nil if the meter is empty and was never stored.
local function close(meter)
    local limit = meter.limit
    if limit.kind == "concurrency" and limit.enforce and Nodes.shared > 0 then
        Allotments.update(meter)
    end
    if meter.returned and meter.returned.at + REMEMBER_RETURN < now then
        meter.returned = nil
    end
    local idle_at = Partition.add_to_index(meter)
    if meter.kept and Notice.is_due(meter) then
        Notice.send(meter, idle_at)
    end
    return meter.kept and encode(meter)
end

function Partition.save()
    for name, meters in pairs(opened) do
        local fields = {}
        for scope, meter in pairs(meters) do
            local stored = meter and close(meter)
            if stored then
                fields[#fields + 1], fields[#fields + 2] = scope, stored
            end
        end
        if #fields > 0 then
            redis.call("HSET", Table.key(name), unpack(fields))
        end
    end
    Table.finish()
    Nodes.finish()
end

return Partition
