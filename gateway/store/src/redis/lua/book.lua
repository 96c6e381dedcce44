-- One provider's meters. Each is read once in a run, and written once at its end.

local Book = {}

local OVERFLOW = "overflow"
-- Keys expire by the millisecond, so one is renewed before its meter could outlast it.
local LEAST_SPARE = 1e6
local opened = {}

local function key(name, scope)
    return Batch.key("meter", name, scope)
end

function Book.index(name)
    return Batch.key("scopes", name)
end

-- For looking only: it is not written back.
function Book.current(name, scope)
    local at = key(name, scope)
    local stored = not opened[at] and redis.call("GET", at)
    return stored and cmsgpack.unpack(stored) or opened[at]
end

local function find(name, scope)
    local meter = Book.current(name, scope)
    opened[key(name, scope)] = meter
    return meter
end

function Book.open(limit, scope)
    local meter = find(limit.name, scope)
    if not meter then
        meter = Meter.new(key(limit.name, scope), limit)
        meter.scope = scope
        opened[meter.key] = meter
    end
    return meter
end

-- Gives a meter that binds its place among the limit's scopes.
function Book.enlist(meter)
    local idle_at = Meter.idle_at(meter)
    if idle_at > Batch.now and idle_at + LEAST_SPARE > (meter.kept or 0) then
        meter.kept = Batch.enlist(Book.index(meter.limit.name), meter.scope, idle_at)
    end
    return idle_at
end

-- A new scope that may have been spending from the overflow starts with all of that spend.
local function inherit(meter, overflow)
    meter.limit, meter.next_turn, meter.untold = overflow.limit, overflow.next_turn, math.huge
    meter.log = Log.copy(overflow.log, meter.log.key)
    meter.deficit = { lanes = Usage.copy(overflow.deficit.lanes), at = overflow.deficit.at }
    local watch = overflow.watch
    meter.watch = watch and {
        flying = Log.copy(watch.flying, meter.key .. " flying"),
        seen = watch.seen and Usage.copy(watch.seen),
    }
end

-- The claim's own meter, or the one that the scopes past `max_scopes` share.
function Book.meter_for(claim, max_scopes)
    local limit = claim.limit
    if claim.listed or find(limit.name, claim.scope) then
        return Book.open(limit, claim.scope)
    end
    local overflow = find(limit.name, OVERFLOW)
    local binds = overflow and Meter.idle_at(overflow) > Batch.now
    local scopes = redis.call("ZCOUNT", Book.index(limit.name), Batch.digits(Batch.now), "+inf")
    -- Nothing would give back slots that were copied, so the scope stays where they are.
    if scopes >= max_scopes or (binds and limit.kind == "concurrency") then
        return Book.open(limit, OVERFLOW)
    end
    local meter = Book.open(limit, claim.scope)
    if binds then
        inherit(meter, overflow)
    end
    return meter
end

function Book.save()
    for at, meter in pairs(opened) do
        local idle_at = Book.enlist(meter)
        if meter.kept then
            Notice.send_if_due(meter, idle_at)
            local millis = Batch.millis_to(meter.kept)
            redis.call("SET", at, cmsgpack.pack(meter), "PX", millis)
            redis.call("PEXPIRE", meter.log.key, millis)
            if meter.watch then
                redis.call("PEXPIRE", meter.watch.flying.key, millis)
            end
        end
    end
end

return Book
