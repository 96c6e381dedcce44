-- Follows the provider's count of one limit. Mirrors budget/watch.rs.

local Watch = {}

local LONGEST_FLIGHT = 60e6
local FLIGHT_GRAIN = 1e6
local SCOUT_LEASE = 1e6

-- A count that lapses with less than `low` left calls for a scout.
function Watch.advance(watch, low)
    Log.pop_ended(watch.flying)
    if watch.seen and watch.seen["until"] <= Batch.now then
        watch.wants_scout = Watch.ceiling(watch) < low
        watch.seen = nil
    end
end

-- How much longer calls wait for a scout, at most.
function Watch.scouting(watch)
    return (watch.scouting_until or 0) > Batch.now and watch.scouting_until - Batch.now or nil
end

-- What the provider's count leaves, after calls in flight.
function Watch.ceiling(watch)
    return watch.seen and watch.seen.remaining - Usage.total(watch.flying.usage)
end

function Watch.idle_at(watch)
    return math.max(watch.flying.last, watch.seen and watch.seen["until"] or 0)
end

function Watch.take_off(watch, amount)
    if watch.wants_scout then
        watch.wants_scout, watch.scouting_until = nil, Batch.after(SCOUT_LEASE)
    end
    local ends = Batch.after(LONGEST_FLIGHT)
    Log.add(watch.flying, ends, Usage.SHARED, amount, FLIGHT_GRAIN)
    return ends
end

function Watch.land(watch, amount, ends)
    Log.remove(watch.flying, ends, Usage.SHARED, amount, FLIGHT_GRAIN)
end

function Watch.deduct(watch, amount)
    if watch.seen then
        watch.seen.remaining = math.max(watch.seen.remaining - amount, -1e18)
    end
end

-- Returns whether the observation is the newest known.
function Watch.observe(watch, new)
    local ends, seen = Batch.after(new.lasts), watch.seen
    if seen then
        local overlapped = new.admitted < seen.received
        if overlapped and (new.dated < seen.dated or new.resets_at < seen.resets_at) then
            return false
        end
        if new.resets_at ~= 0 and new.resets_at == seen.resets_at then
            ends = math.min(ends, seen["until"])
            seen["until"] = ends
        end
        if overlapped and new.resets_at == seen.resets_at and new.remaining >= seen.remaining then
            return false
        end
    end
    watch.seen = {
        remaining = new.remaining,
        ["until"] = ends,
        received = Batch.now,
        resets_at = new.resets_at,
        dated = new.dated,
    }
    watch.wants_scout, watch.scouting_until = nil, nil
    return true
end

return Watch
