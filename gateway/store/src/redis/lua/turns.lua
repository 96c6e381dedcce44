-- Turns between nodes, so that a busy one does not starve a quiet one.
--
-- A node with a call waiting is a waiter at the meter that blocks that call longest. A node may take
-- only what leaves enough for every older waiter. A waiter expires soon after it was due to try again.
--
-- A node asks for many calls at once. Of a meter at which other nodes wait, those takes together
-- get only an equal share of what is free: half if one other node waits, and a third if two do.
--
-- In a stored meter, `places` has the waiters by node. A waiter's `lapses` is when it expires.
-- `wanted_until` is the latest time at which a waiter will try again.

local Turns = {}

-- How late a waiter may be in trying again.
local GRACE = 250000
local NO_WAITERS = {}
local now = Batch.now

-- While takes that were asked for at once are run: each meter's usage before the first of them.
local used_before = nil

function Turns.start_sharing()
    used_before = {}
end

function Turns.stop_sharing()
    used_before = nil
end

-- What the takes that were asked for with this one have had of the meter.
local function taken_so_far(meter, usage)
    if not used_before then
        return 0
    end
    used_before[meter] = used_before[meter] or Usage.total(usage)
    return Usage.total(usage) - used_before[meter]
end

-- Since when this node has been waiting at any of these meters.
function Turns.since(meters)
    local since = now
    for _, meter in ipairs(meters) do
        for node, waiter in pairs(meter.places or NO_WAITERS) do
            if waiter.lapses <= now then
                meter.places[node] = nil
            elseif node == Batch.node then
                since = math.min(since, waiter.since)
            end
        end
    end
    return since
end

-- The wait of a claim that fits, if it would take what older waiters need.
function Turns.wait(meter, claim, since)
    if not (claim.limit.enforce and claim.cost > 0) then
        return nil
    elseif claim.limit.kind == "concurrency" and Allotments.covers(meter, claim) then
        return nil
    end
    local usage, lapses = Meter.counted(meter), nil
    local all, nodes, taken = Usage.copy(claim), 1, taken_so_far(meter, usage)
    for node, waiter in pairs(meter.places) do
        local older = waiter.since < since or (waiter.since == since and node < Batch.node)
        -- Nothing is kept for a waiter that must leave more headroom than this claim.
        local competes = node ~= Batch.node and waiter.headroom <= claim.headroom
        nodes = nodes + (competes and 1 or 0)
        if competes and older then
            lapses = math.min(lapses or waiter.lapses, waiter.lapses)
            if waiter.reserve_id == claim.reserve_id then
                all.cost = all.cost + waiter.cost
            else
                local own = Usage.unspent(usage, claim.limit, waiter.reserve_id)
                all.headroom = all.headroom + math.max(waiter.cost - own, 0)
            end
        end
    end
    if nodes > 1 and taken > 0 and taken + claim.cost > (taken + Usage.available(usage, claim)) / nodes then
        return { known = false, span = 0 }
    elseif not lapses then
        return nil
    end
    local span = lapses - now
    if Usage.available(usage, all) < all.cost then
        span = math.min(span, Meter.time_to_fit(meter, usage, all).span or span)
    elseif claim.limit.spread and taken == 0 then
        span = math.min(span, claim.gap)
    elseif Usage.available(usage, all, Meter.counted_ceiling(meter)) >= all.cost then
        return nil
    end
    return { known = false, span = span }
end

function Turns.leave(meter)
    if meter.places then
        meter.places[Batch.node] = nil
        meter.places = next(meter.places) and meter.places or nil
    end
end

function Turns.join(meter, claim, wait, since, max_wait)
    meter.wanted_until = math.max(meter.wanted_until or 0, Batch.after(wait.span or max_wait))
    if wait.known and wait.span > max_wait then
        return
    end
    meter.places = meter.places or {}
    meter.places[Batch.node] = {
        since = since,
        lapses = Batch.after(math.min(wait.span or max_wait, max_wait) + GRACE),
        cost = claim.cost,
        reserve_id = claim.reserve_id,
        headroom = claim.headroom,
    }
end

-- Wakes the nodes that wait, if `correction` may let a call go sooner than they were told.
-- A node wakes its own calls, unless it asks for that with `wakes_own`.
function Turns.wake(meter, correction, wakes_own)
    local from, to, wanted = correction.from, correction.to, meter.wanted_until or 0
    local freed = to.reserved + to.shared < from.reserved + from.shared
    local sooner = meter.limit.kind ~= "bucket" and to["end"] < math.min(from["end"], wanted)
    local answered = from.in_flight_until ~= to.in_flight_until or correction.observation
    if freed or sooner or answered then
        Turns.wake_all(meter, wakes_own)
    end
end

function Turns.wake_all(meter, wakes_own)
    if (meter.wanted_until or 0) <= now then
        return
    end
    meter.wanted_until = nil
    for _, waiter in pairs(meter.places or NO_WAITERS) do
        waiter.lapses = math.min(waiter.lapses, now + GRACE)
    end
    Batch.publish("freed", { limit = meter.limit.name, scope = meter.scope, wakes_own = wakes_own or false })
end

return Turns
