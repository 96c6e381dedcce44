-- Turns between nodes, so that a busy one does not starve a quiet one.
--
-- A node with a call waiting has a place at the meter that holds it up longest. Others must leave
-- room for every place older than theirs. A place lapses soon after its node was due back.

local Turns = {}

-- How long a node has to come back.
local GRACE = 250000
local now = Batch.now

-- Since when this node has been waiting at any of these meters.
function Turns.since(meters)
    local since = now
    for _, meter in ipairs(meters) do
        for node, place in pairs(meter.places or {}) do
            if place.lapses <= now then
                meter.places[node] = nil
            elseif node == Batch.node then
                since = math.min(since, place.since)
            end
        end
    end
    return since
end

-- The wait of a claim that fits, if it would take what older places are due.
function Turns.wait(meter, claim, since)
    if not (meter.places and claim.limit.enforce and claim.cost > 0) then
        return nil
    end
    local usage, lapses = Meter.usage(meter), nil
    local all = Usage.copy(claim)
    for node, place in pairs(meter.places) do
        local older = place.since < since or (place.since == since and node < Batch.node)
        -- What a call lacks only because it must leave headroom, it does not hold.
        if node ~= Batch.node and older and place.headroom <= claim.headroom then
            lapses = math.min(lapses or place.lapses, place.lapses)
            if place.lane == claim.lane then
                all.cost = all.cost + place.cost
            else
                local own = Usage.unspent(usage, claim.limit, place.lane)
                all.headroom = all.headroom + math.max(place.cost - own, 0)
            end
        end
    end
    if not lapses then
        return nil
    end
    local span = lapses - now
    if Usage.room(usage, all) < all.cost then
        span = math.min(span, Meter.time_to_fit(meter, usage, all).span or span)
    elseif claim.limit.spread then
        span = math.min(span, claim.gap)
    elseif Usage.room(usage, all, Meter.ceiling(meter)) >= all.cost then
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

function Turns.join(meter, claim, wait, since, patience)
    meter.wanted_until = math.max(meter.wanted_until or 0, Batch.after(wait.span or patience))
    if wait.known and wait.span > patience then
        return
    end
    meter.places = meter.places or {}
    meter.places[Batch.node] = {
        since = since,
        lapses = Batch.after(math.min(wait.span or patience, patience) + GRACE),
        cost = claim.cost,
        lane = claim.lane,
        headroom = claim.headroom,
    }
end

-- Wakes the nodes that wait, if `change` may let a call go sooner than they were told.
function Turns.wake(meter, change)
    local from, to, wanted = change.from, change.to, meter.wanted_until or 0
    local freed = to.reserved + to.shared < from.reserved + from.shared
    local sooner = meter.limit.kind ~= "bucket" and to["end"] < math.min(from["end"], wanted)
    if wanted <= now or not (freed or sooner or from.flight ~= to.flight or change.observation) then
        return
    end
    meter.wanted_until = nil
    for _, place in pairs(meter.places or {}) do
        place.lapses = math.min(place.lapses, now + GRACE)
    end
    Batch.publish("room", { limit = meter.limit.name, scope = meter.scope })
end

return Turns
