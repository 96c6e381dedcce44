-- What one scope has spent of one limit. Mirrors budget/meter.rs, except that a concurrency slot
-- is a lease: an entry of its own, which ends unless its node renews it.
--
-- A wait is `{ known = true, span = N }` for "at least", and otherwise "until another call ends,
-- but check again after `span`".
--
-- Of the stored fields, `watch` is the provider's count, `holders` has concurrency slots by node,
-- `untold` sums the changes since the last notice, and `kept` is when the meter's keys expire.
-- `carried` is `CarryOver` in budget/charge.rs, and is left out until the limit changes its shape.

local Meter = {}

local CELLS_PER_WINDOW = 1024
local BUCKET_GRAIN = 1000
local ONE = 1e6
local NODE_ID_LENGTH = 16
local now = Batch.now

Meter.TIMER_SLACK = 5000

function Meter.new(key, limit)
    return {
        key = key,
        limit = limit,
        log = Log.new(key .. " log"),
        deficit = { lanes = {}, at = now },
        next_turn = 0,
        holders = {},
        untold = 0,
    }
end

-- The node works out calendars, and sends the boundaries around the present.
function Meter.end_of(claim, counted)
    local limit = claim.limit
    if limit.kind == "rate" then
        return math.min(counted + limit.window, Batch.NEVER)
    elseif limit.kind == "bucket" then
        return counted
    end
    for _, boundary in ipairs(claim.boundaries) do
        if boundary > counted then
            return boundary
        end
    end
    return claim.boundaries[#claim.boundaries] or Batch.NEVER
end

-- As `end_of`, under the meter's own limit. If that is a quota that only another node has, `claim`
-- lacks its boundaries. Its spend then tells when its period ends, or else a whole period is assumed.
function Meter.own_end_of(meter, claim, counted)
    local limit = meter.limit
    if limit.kind ~= "quota" then
        return Meter.end_of({ limit = limit, boundaries = {} }, counted)
    elseif claim and claim.limit.shape == limit.shape then
        return Meter.end_of(claim, counted)
    end
    local entry = Log.find(meter.log, function(entry)
        return entry.ends > counted
    end)
    return entry and entry.ends or math.min(counted + limit.window, Batch.NEVER)
end

-- Whether wait `a` matters more than `b`. Either may be nil.
function Meter.is_longer(a, b)
    if not (a and b) then
        return a ~= nil
    elseif a.known ~= b.known then
        return a.known
    end
    return (a.span or -1) > (b.span or -1)
end

local function at_least(wait, span)
    local other = { known = true, span = span }
    return Meter.is_longer(other, wait) and other or wait
end

function Meter.grain(limit)
    if limit.kind == "rate" then
        return math.max(math.floor(limit.window / CELLS_PER_WINDOW), 1)
    end
    return limit.kind == "bucket" and BUCKET_GRAIN or 1
end

function Meter.usage(meter)
    return Bucket.usage(meter.deficit, meter.log.usage)
end

local function others(meter)
    return meter.watch and meter.watch.others or {}
end

-- Without the tokens that only the provider's counts have taken from a bucket.
local function own_usage(meter)
    local usage = Meter.usage(meter)
    for reserve_id, amount in pairs(others(meter)) do
        Usage.add(usage, reserve_id, -amount)
    end
    return usage
end

local function refill_to(meter, limit, time)
    Bucket.refill_to(meter.deficit, limit, time)
    if meter.watch and meter.watch.others then
        Usage.limit_to(meter.watch.others, Bucket.usage(meter.deficit, {}))
    end
end

function Meter.record(meter, ends, reserve_id, amount)
    if ends > now then
        Log.add(meter.log, ends, reserve_id, amount, Meter.grain(meter.limit))
    elseif meter.limit.kind == "bucket" then
        Usage.add(meter.deficit.lanes, reserve_id, amount)
    end
end

local function count_slots(meter, lease, amount)
    Usage.add(meter.holders, lease:sub(1, NODE_ID_LENGTH), amount)
    meter.untold = meter.untold + math.abs(amount)
end

function Meter.parts(claim, charge)
    return { { claim.reserve_id, charge.reserved }, { Usage.SHARED, charge.shared } }
end

-- Starts a lease, or renews it.
function Meter.lease(meter, claim, charge, lease)
    for _, part in ipairs(Meter.parts(claim, charge)) do
        local entry = { ends = now + Batch.lease, reserve_id = part[1], amount = part[2], tag = lease }
        if entry.amount > 0 and Log.insert(meter.log, entry) then
            count_slots(meter, lease, entry.amount)
        end
    end
end

function Meter.release(meter, claim, charge, lease)
    for _, part in ipairs(Meter.parts(claim, charge)) do
        local entry = { reserve_id = part[1], amount = part[2], tag = lease }
        if entry.amount > 0 and Log.delete(meter.log, entry) then
            count_slots(meter, lease, -entry.amount)
        end
    end
end

-- When the limit gets another kind or window, all that is in use counts as just spent.
local function carry_over(meter, claim)
    local usage, last = own_usage(meter), meter.carried or { at = 0, ends = 0 }
    for field, value in pairs(Meter.new(meter.key, claim.limit)) do
        meter[field] = value
    end
    meter.untold, meter.told_at = math.huge, nil
    refill_to(meter, claim.limit, now)
    if not next(usage) then
        last.ends = 0
        return
    end
    local ends = claim.limit.kind == "concurrency" and 0 or Meter.end_of(claim, now)
    for reserve_id, amount in pairs(usage) do
        Meter.record(meter, ends, reserve_id, amount)
    end
    local since = now < last.ends and last.since or last.at
    meter.carried = { at = math.max(now, last.at) + 1, since = since, ends = ends }
end

-- Must come before any other use.
function Meter.advance(meter, claim)
    local limit = claim.limit
    local reshaped = meter.limit.shape ~= limit.shape
    for _, entry in ipairs(Log.pop_ended(meter.log)) do
        if meter.limit.kind == "concurrency" then
            count_slots(meter, entry.tag, -entry.amount)
        elseif meter.limit.kind == "bucket" then
            if not reshaped then
                refill_to(meter, limit, entry.ends)
            end
            Usage.add(meter.deficit.lanes, entry.reserve_id, entry.amount)
        end
    end
    if reshaped then
        carry_over(meter, claim)
    end
    meter.limit = limit
    refill_to(meter, limit, now)
    if not limit.observed then
        meter.watch = nil
    elseif meter.watch then
        local ours = limit.capacity - Usage.total(meter.log.usage)
        ProviderCount.advance(meter.watch, math.min(ours, math.floor(limit.capacity / 2)))
    end
end

-- In a bucket, an observation has already lowered the level.
function Meter.ceiling(meter)
    return meter.limit.kind ~= "bucket" and meter.watch and ProviderCount.ceiling(meter.watch) or nil
end

-- Units that the provider may not have counted yet are treated as if it counted them now.
function Meter.time_to_fit(meter, usage, claim)
    local kind = claim.limit.kind
    local span
    if kind == "concurrency" then
        local expires = Log.first_end(meter.log)
        return { known = false, span = expires and expires - now }
    elseif kind == "bucket" then
        span = Bucket.time_to_fit(usage, claim)
    else
        local later = Usage.copy(usage)
        local freeing = Log.find(meter.log, function(entry)
            Usage.add(later, entry.reserve_id, -entry.amount)
            return Usage.available(later, claim) >= claim.cost
        end)
        span = freeing and math.min(freeing.ends, Meter.end_of(claim, now)) - now
    end
    return { known = span ~= nil, span = span }
end

local function time_to_more(meter, usage, claim)
    local limit = claim.limit
    if limit.kind == "quota" then
        return Batch.time_to(Meter.end_of(claim, now))
    elseif limit.kind == "rate" then
        return math.min(Log.first_end(meter.log) or now, Meter.end_of(claim, now)) - now
    elseif limit.kind == "bucket" then
        return math.floor(limit.window * math.min(ONE, Usage.total(usage)) / limit.capacity)
    end
    return 0
end

-- How long the provider's count holds the claim back: until it fits, or until the next probe.
local function observed_wait(meter, claim)
    local usage, ceiling = Meter.usage(meter), Meter.ceiling(meter)
    local ours = Usage.available(usage, claim)
    local span
    if next(others(meter)) and ours < claim.cost then
        span = Bucket.time_to_fit(usage, claim)
    elseif ceiling and Usage.available(usage, claim, ceiling) < math.min(claim.cost, ours) then
        span = meter.watch.seen["until"] - now
    else
        return nil
    end
    local probe = ProviderCount.probe_wait(meter.watch)
    span = span and math.min(span, probe or span) or probe
    return span ~= 0 and { known = span ~= nil, span = span } or nil
end

-- Nil if the claim fits. The second result is true if the wait comes from the provider's count.
function Meter.wait(meter, claim)
    local usage = own_usage(meter)
    local wait = Usage.available(usage, claim) < claim.cost and Meter.time_to_fit(meter, usage, claim) or nil
    if claim.limit.spread and now < meter.next_turn then
        wait = at_least(wait, meter.next_turn - now)
    end
    local theirs = meter.watch and observed_wait(meter, claim)
    local observed = Meter.is_longer(theirs, wait) or nil
    wait = observed and theirs or wait
    local span = claim.limit.kind ~= "bucket" and meter.watch and ProviderCount.refresh_wait(meter.watch)
    local refresh = span and { known = false, span = span } or nil
    return Meter.is_longer(refresh, wait) and refresh or wait, observed
end

-- What the claim's caller may still spend, and how long until more comes.
function Meter.remaining(meter, claim)
    local usage, ceiling = Meter.usage(meter), Meter.ceiling(meter)
    local ours, theirs = Usage.available(usage, claim), Usage.available(usage, claim, ceiling)
    if theirs < ours then
        local probe = theirs < claim.cost and ProviderCount.probe_wait(meter.watch) or math.huge
        return math.max(theirs, 0), math.min(meter.watch.seen["until"] - now, probe)
    end
    return math.max(ours, 0), time_to_more(meter, usage, claim)
end

local function split(meter, claim, amount, ends)
    local reserved = Usage.reserved_part(Meter.usage(meter), claim, amount)
    local at = math.max(now, meter.carried and meter.carried.at or 0)
    return { at = at, ["end"] = ends, reserved = reserved, shared = amount - reserved }
end

function Meter.charge(meter, claim, amount, ends)
    local charge = split(meter, claim, amount, ends)
    Meter.record(meter, ends, claim.reserve_id, charge.reserved)
    Meter.record(meter, ends, Usage.SHARED, charge.shared)
    meter.untold = meter.untold + amount
    return charge
end

function Meter.take(meter, claim, reach, lease)
    if claim.limit.spread then
        local on_time = now >= meter.next_turn and now - meter.next_turn <= Meter.TIMER_SLACK
        meter.next_turn = (on_time and meter.next_turn or now) + claim.gap
    end
    local charge
    if claim.limit.kind == "concurrency" then
        charge = split(meter, claim, claim.cost, Batch.NEVER)
        Meter.lease(meter, claim, charge, lease)
    else
        charge = Meter.charge(meter, claim, claim.cost, Meter.end_of(claim, Batch.after(reach)))
    end
    if claim.limit.observed then
        meter.watch = meter.watch or { flying = Log.new(meter.key .. " flying") }
        charge.in_flight_until = ProviderCount.start_call(meter.watch, claim.cost)
    end
    return charge
end

-- What the gateway's own calls spent stays counted.
function Meter.clear_provider_count(meter)
    for reserve_id, amount in pairs(ProviderCount.clear(meter.watch)) do
        Usage.add(meter.deficit.lanes, reserve_id, -amount)
    end
    meter.untold = math.huge
end

-- From when the meter is empty and can be dropped, if nothing more is spent.
function Meter.idle_at(meter)
    local idle_at = next(meter.log.usage) and meter.log.last or 0
    if meter.limit.kind == "bucket" then
        idle_at = math.max(idle_at, now) + Bucket.time_to_fill(Meter.usage(meter), meter.limit)
    end
    local observed_until = meter.watch and ProviderCount.idle_at(meter.watch) or 0
    return math.min(math.max(idle_at, observed_until, meter.next_turn), Batch.NEVER)
end

-- In the form of `Meter` in Rust.
function Meter.export(meter)
    local count = meter.watch
    return {
        shape = meter.limit.shape,
        log = Log.export(meter.log),
        deficit = { lanes = Usage.list(meter.deficit.lanes), at = meter.deficit.at },
        next_turn = meter.next_turn,
        watch = count and {
            flying = Log.export(count.flying),
            seen = count.seen,
            others = Usage.list(others(meter)),
        },
    }
end

return Meter
