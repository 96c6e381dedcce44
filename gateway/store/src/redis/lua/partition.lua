-- One partition's meters. Each is read once in a run, and written once at its end.

local Partition = {}

local OVERFLOW = "overflow"
-- A meter's keys are given a later expiry once the meter would end within this long of the present one.
local LEAST_SPARE = 1e6
local opened = {}

local function key(name, scope)
    return Batch.key("meter", name, scope)
end

function Partition.index(name)
    return Batch.key("scopes", name)
end

-- For reading only: the meter is not saved at the end of the run.
function Partition.current(name, scope)
    local meter_key = key(name, scope)
    return opened[meter_key] or Batch.read(meter_key)
end

-- Nil if the scope has no meter.
function Partition.find(name, scope)
    local meter = Partition.current(name, scope)
    opened[key(name, scope)] = meter
    return meter
end

function Partition.open(limit, scope)
    local meter = Partition.find(limit.name, scope)
    if not meter then
        meter = Meter.new(key(limit.name, scope), limit)
        meter.scope = scope
        opened[meter.key] = meter
    end
    return meter
end

-- Lists a meter that is not empty among its limit's scopes. Returns from when it is empty.
function Partition.add_to_index(meter)
    local idle_at = Meter.idle_at(meter)
    if idle_at > Batch.now and idle_at + LEAST_SPARE > (meter.kept or 0) then
        meter.kept = Batch.add_to_index(Partition.index(meter.limit.name), meter.scope, idle_at)
    end
    return idle_at
end

-- A new scope that may have been spending from the overflow starts with all of that spend.
local function inherit(meter, overflow)
    meter.limit, meter.next_turn, meter.untold = overflow.limit, overflow.next_turn, math.huge
    meter.log = Log.copy(overflow.log, meter.log.key)
    meter.deficit = { lanes = Usage.copy(overflow.deficit.lanes), at = overflow.deficit.at }
    meter.carried = overflow.carried and Usage.copy(overflow.carried)
    local count = overflow.watch
    meter.watch = count and {
        flying = Log.copy(count.flying, meter.key .. " flying"),
        seen = count.seen and Usage.copy(count.seen),
        others = count.others and Usage.copy(count.others),
    }
end

-- The claim's own meter, or the one that the scopes past `max_scopes` share.
function Partition.meter_for(claim, max_scopes)
    local limit = claim.limit
    if claim.listed or Partition.find(limit.name, claim.scope) then
        return Partition.open(limit, claim.scope)
    end
    local overflow = Partition.find(limit.name, OVERFLOW)
    local in_use = overflow and Meter.idle_at(overflow) > Batch.now
    local scopes = redis.call("ZCOUNT", Partition.index(limit.name), Batch.digits(Batch.now), "+inf")
    -- No call would give back copied concurrency slots, so the scope stays in the overflow.
    if scopes >= max_scopes or (in_use and limit.kind == "concurrency") then
        return Partition.open(limit, OVERFLOW)
    end
    local meter = Partition.open(limit, claim.scope)
    if in_use then
        inherit(meter, overflow)
    end
    return meter
end

function Partition.save()
    for meter_key, meter in pairs(opened) do
        local idle_at = Partition.add_to_index(meter)
        if meter.kept then
            Notice.send_if_due(meter, idle_at)
            local millis = Batch.millis_to(meter.kept)
            redis.call("SET", meter_key, cmsgpack.pack(meter), "PX", millis)
            redis.call("PEXPIRE", meter.log.key, millis)
            if meter.watch then
                redis.call("PEXPIRE", meter.watch.flying.key, millis)
            end
        end
    end
end

return Partition
