-- Turns between nodes, so that a busy one does not starve a quiet one.
--
-- A node with a call waiting is a waiter at the meter that blocks that call longest. A node may take
-- only what leaves enough for every older waiter. A waiter expires soon after it was due to try again.
--
-- In a stored meter, `places` has the waiters by node. A waiter's `lane` is its reserve id, and
-- `lapses` is when it expires. `wanted_until` is the latest time at which a waiter will try again.

local Turns = {}

-- How late a waiter may be in trying again.
local GRACE = 250000
local now = Batch.now

-- Since when this node has been waiting at any of these meters.
function Turns.since(meters)
    local since = now
    for _, meter in ipairs(meters) do
        for node, waiter in pairs(meter.places or {}) do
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
    if not (meter.places and claim.limit.enforce and claim.cost > 0) then
        return nil
    end
    local usage, lapses = Meter.usage(meter), nil
    local all = Usage.copy(claim)
    for node, waiter in pairs(meter.places) do
        local older = waiter.since < since or (waiter.since == since and node < Batch.node)
        -- Nothing is kept for a waiter that must leave more headroom than this claim.
        if node ~= Batch.node and older and waiter.headroom <= claim.headroom then
            lapses = math.min(lapses or waiter.lapses, waiter.lapses)
            if waiter.lane == claim.reserve_id then
                all.cost = all.cost + waiter.cost
            else
                local own = Usage.unspent(usage, claim.limit, waiter.lane)
                all.headroom = all.headroom + math.max(waiter.cost - own, 0)
            end
        end
    end
    if not lapses then
        return nil
    end
    local span = lapses - now
    if Usage.available(usage, all) < all.cost then
        span = math.min(span, Meter.time_to_fit(meter, usage, all).span or span)
    elseif claim.limit.spread then
        span = math.min(span, claim.gap)
    elseif Usage.available(usage, all, Meter.ceiling(meter)) >= all.cost then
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
        lane = claim.reserve_id,
        headroom = claim.headroom,
    }
end

-- Wakes the nodes that wait, if `correction` may let a call go sooner than they were told.
function Turns.wake(meter, correction)
    local from, to, wanted = correction.from, correction.to, meter.wanted_until or 0
    local freed = to.reserved + to.shared < from.reserved + from.shared
    local sooner = meter.limit.kind ~= "bucket" and to["end"] < math.min(from["end"], wanted)
    local answered = from.in_flight_until ~= to.in_flight_until or correction.observation
    if freed or sooner or answered then
        Turns.wake_all(meter)
    end
end

function Turns.wake_all(meter)
    if (meter.wanted_until or 0) <= now then
        return
    end
    meter.wanted_until = nil
    for _, waiter in pairs(meter.places or {}) do
        waiter.lapses = math.min(waiter.lapses, now + GRACE)
    end
    Batch.publish("room", { limit = meter.limit.name, scope = meter.scope })
end

return Turns
