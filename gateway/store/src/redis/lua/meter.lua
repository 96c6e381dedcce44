-- What one scope has spent of one limit. Mirrors budget/meter.rs, except that concurrency slots are
-- counted by node: see slots.lua.
--
-- A wait is `{ known = true, span = N }` for "at least", and otherwise "until another call ends,
-- but check again after `span`".
--
-- Of the stored fields, `watch` is the provider's count, `untold` sums the changes since the last
-- notice, and `kept` is when the meter is removed. `carried` is `CarryOver` in budget/charge.rs. Most
-- fields are left out until they are needed. `for_silent` is what must stay unspent for silent nodes
-- until `for_silent_until`, and is not stored.

local Meter = {}

local ONE = 1e6
local NONE = {}
local now = Batch.now

Meter.TIMER_SLACK = 5000
-- `NODE_TIMEOUT` in state/presence.rs.
Meter.LEAST_HOLD = 10e6

-- A scope has no space in it, so these differ from every meter's field.
function Meter.log_name(scope)
    return scope .. " log"
end

function Meter.flying_name(scope)
    return scope .. " flying"
end

function Meter.new(limit, scope)
    return {
        limit = limit,
        scope = scope,
        log = Log.new(limit.table, Meter.log_name(scope)),
        deficit = limit.kind == "bucket" and { lanes = {}, at = now } or nil,
        untold = 0,
    }
end

function Meter.delete_pages(meter)
    Log.delete_pages(meter.log)
    if meter.watch then
        Log.delete_pages(meter.watch.flying)
    end
end

-- The meter's record of the provider's count, which is made if there is none.
function Meter.watch(meter)
    meter.watch = meter.watch or { flying = Log.new(meter.limit.table, Meter.flying_name(meter.scope)) }
    return meter.watch
end

-- The node works out calendars, and sends the boundaries around the present.
function Meter.end_of(claim, counted)
    local limit = claim.limit
    if limit.kind == "rate" then
        return math.min(counted + limit.window, Batch.NEVER)
    elseif limit.kind == "bucket" then
        return counted
    end
    local boundaries = claim.boundaries or NONE
    for _, boundary in ipairs(boundaries) do
        if boundary > counted then
            return boundary
        end
    end
    return boundaries[#boundaries] or Batch.NEVER
end

-- As `end_of`, under the meter's own limit. If that is a quota that only another node has, `claim`
-- lacks its boundaries. Its spend then tells when its period ends, or else a whole period is assumed.
function Meter.own_end_of(meter, claim, counted)
    local limit = meter.limit
    if limit.kind ~= "quota" then
        return Meter.end_of({ limit = limit }, counted)
    elseif claim and claim.limit.shape == limit.shape then
        return Meter.end_of(claim, counted)
    end
    local ends = Log.find(meter.log, function(ends)
        return ends > counted
    end)
    return ends or math.min(counted + limit.window, Batch.NEVER)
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

-- The result must not be changed.
function Meter.usage(meter)
    return meter.deficit and Bucket.usage(meter.deficit, meter.log.usage) or meter.log.usage
end

-- What a call cannot have: the usage, and what is kept for silent nodes. It must not be changed.
function Meter.counted(meter)
    local usage = Meter.usage(meter)
    if (meter.for_silent or 0) > 0 then
        usage = Usage.copy(usage)
        usage[Usage.FOR_SILENT] = meter.for_silent
    end
    return usage
end

local function others(meter)
    return meter.watch and meter.watch.others or NONE
end

-- Without the tokens that only the provider's counts have taken from a bucket.
local function own_part(meter, usage)
    if next(others(meter)) then
        usage = Usage.copy(usage)
        for reserve_id, amount in pairs(others(meter)) do
            Usage.add(usage, reserve_id, -amount)
        end
    end
    return usage
end

local function refill_to(meter, limit, time)
    if meter.deficit then
        Bucket.refill_to(meter.deficit, limit, time)
    end
    if meter.watch and meter.watch.others then
        Usage.limit_to(meter.watch.others, meter.deficit and Bucket.usage(meter.deficit, NONE) or NONE)
    end
end

function Meter.record(meter, ends, reserve_id, amount)
    if ends > now then
        Log.add(meter.log, ends, reserve_id, amount, meter.limit.grain)
    elseif meter.deficit then
        Usage.add(meter.deficit.lanes, reserve_id, amount)
    end
end

-- When the limit gets another kind or window, all that is in use counts as just spent.
local function carry_over(meter, claim)
    local usage, last = own_part(meter, Meter.usage(meter)), meter.carried or { at = 0, ends = 0 }
    Log.delete_pages(meter.log)
    local new = Meter.new(claim.limit, meter.scope)
    meter.limit, meter.log, meter.deficit, meter.untold = new.limit, new.log, new.deficit, math.huge
    meter.next_turn, meter.holders, meter.allotted, meter.forecast, meter.told_at = nil, nil, nil, nil, nil
    meter.has_news, meter.for_silent = nil, nil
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
    if meter.holders then
        Slots.free_lapsed(meter)
    elseif meter.log.first <= now then
        Log.pop_ended(meter.log, meter.deficit and function(ends, reserve_id, amount)
            if not reshaped then
                refill_to(meter, limit, ends)
            end
            Usage.add(meter.deficit.lanes, reserve_id, amount)
        end)
    end
    if reshaped then
        carry_over(meter, claim)
    end
    meter.limit = limit
    if meter.deficit or meter.watch then
        refill_to(meter, limit, now)
    end
    if meter.watch and not limit.observed then
        Log.delete_pages(meter.watch.flying)
        meter.watch = nil
    elseif meter.watch then
        local ours = limit.capacity - Usage.total(meter.log.usage)
        ProviderCount.advance(meter.watch, math.min(ours, math.floor(limit.capacity / 2)))
    end
end

-- Brings a meter up to the present under its own limit, which may be newer than a call's.
function Meter.advanced(meter)
    Meter.advance(meter, meter)
    return meter
end

-- In a bucket, an observation has already lowered the level.
function Meter.ceiling(meter)
    return meter.limit.kind ~= "bucket" and meter.watch and ProviderCount.ceiling(meter.watch) or nil
end

-- What the provider's count leaves for a call.
function Meter.counted_ceiling(meter)
    local ceiling = meter.watch and Meter.ceiling(meter)
    return ceiling and ceiling - (meter.for_silent or 0)
end

-- Units that the provider may not have counted yet are treated as if it counted them now.
function Meter.time_to_fit(meter, usage, claim)
    local kind = claim.limit.kind
    local span
    if kind == "concurrency" then
        return { known = false, span = Slots.time_to_lapse(meter) }
    elseif kind == "bucket" then
        span = Bucket.time_to_fit(usage, claim)
    else
        local later = Usage.copy(usage)
        local freed_at = Log.find(meter.log, function(_, reserve_id, amount)
            Usage.add(later, reserve_id, -amount)
            return Usage.available(later, claim) >= claim.cost
        end)
        span = freed_at and math.min(freed_at, Meter.end_of(claim, now)) - now
    end
    return { known = span ~= nil, span = span }
end

-- A silent node may be back at any moment, and gives up its share at a known one.
local function until_share_returns(meter, claim, wait)
    local fits = Usage.available(Meter.usage(meter), claim, Meter.ceiling(meter)) >= claim.cost
    local span = meter.for_silent_until - now
    return fits and span < (wait.span or math.huge) and { known = false, span = span } or wait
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
    local usage, ceiling = Meter.counted(meter), Meter.counted_ceiling(meter)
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
    local usage = Meter.counted(meter)
    usage = meter.watch and own_part(meter, usage) or usage
    local wait = Usage.available(usage, claim) < claim.cost and Meter.time_to_fit(meter, usage, claim) or nil
    if wait and usage[Usage.FOR_SILENT] then
        wait = until_share_returns(meter, claim, wait)
    end
    if claim.limit.spread and now < (meter.next_turn or 0) then
        wait = at_least(wait, meter.next_turn - now)
    end
    if not meter.watch then
        return wait
    end
    local theirs = observed_wait(meter, claim)
    local observed = Meter.is_longer(theirs, wait) or nil
    wait = observed and theirs or wait
    local span = claim.limit.kind ~= "bucket" and ProviderCount.refresh_wait(meter.watch)
    local refresh = span and { known = false, span = span } or nil
    return Meter.is_longer(refresh, wait) and refresh or wait, observed
end

-- What the claim's caller may still spend, and how long until more comes.
function Meter.remaining(meter, claim)
    local usage, ceiling = Meter.counted(meter), meter.watch and Meter.counted_ceiling(meter)
    local ours = Usage.available(usage, claim)
    local theirs = ceiling and Usage.available(usage, claim, ceiling) or ours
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
    if charge.reserved > 0 then
        Meter.record(meter, ends, claim.reserve_id, charge.reserved)
    end
    Meter.record(meter, ends, Usage.SHARED, charge.shared)
    meter.untold = meter.untold + amount
    return charge
end

-- The fraction of a limit's refill or pace that the nodes which reach Redis may use.
function Meter.pace(limit)
    return now < Nodes.all_live_until and 1 or Shares.pace(limit)
end

function Meter.take(meter, claim, reach)
    if claim.limit.spread then
        local turn = meter.next_turn or 0
        local on_time = now >= turn and now - turn <= Meter.TIMER_SLACK
        meter.next_turn = (on_time and turn or now) + math.ceil(claim.gap / Meter.pace(claim.limit))
    end
    local charge
    if claim.limit.kind == "concurrency" then
        charge = split(meter, claim, claim.cost, Batch.NEVER)
        Slots.add(meter, claim.reserve_id, charge.reserved)
        Slots.add(meter, Usage.SHARED, charge.shared)
    else
        charge = Meter.charge(meter, claim, claim.cost, Meter.end_of(claim, Batch.after(reach)))
    end
    if claim.limit.observed then
        charge.in_flight_until = ProviderCount.start_call(Meter.watch(meter), claim.cost)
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
    if meter.holders then
        idle_at = now + math.max(Nodes.longest_hold, Meter.LEAST_HOLD)
    elseif meter.deficit then
        idle_at = math.max(idle_at, now) + Bucket.time_to_fill(Meter.usage(meter), meter.limit)
    end
    local observed_until = meter.watch and ProviderCount.idle_at(meter.watch) or 0
    local notice = meter.allotted or meter.forecast
    idle_at = math.max(idle_at, observed_until, meter.next_turn or 0, notice and notice.lasts or 0)
    return math.min(idle_at, Batch.NEVER)
end

-- In the form of `Meter` in Rust.
function Meter.export(meter)
    if meter.holders then
        Slots.free_lapsed(meter)
    end
    local count, log = meter.watch, Log.export(meter.log)
    local deficit = meter.deficit or { lanes = NONE, at = now }
    for _, held in ipairs(meter.holders and log.usage or NONE) do
        table.insert(log.entries, { Batch.NEVER, held[1], held[2] })
    end
    return {
        shape = meter.limit.shape,
        log = log,
        deficit = { lanes = Usage.list(deficit.lanes), at = deficit.at },
        next_turn = meter.next_turn or 0,
        watch = count and {
            flying = Log.export(count.flying),
            seen = count.seen,
            others = Usage.list(others(meter)),
        },
    }
end

return Meter
