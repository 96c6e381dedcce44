-- Follows the provider's count of one limit. Mirrors budget/provider_count.rs.
--
-- The stored fields have other names than in Rust: `flying` is `in_flight`, `seen` is `reported`,
-- `wants_scout` is `needs_refresh`, and `scouting_until` is `refreshing_until`. The fields
-- `others`, `span_stated` and `probed` are left out until they are needed.

local ProviderCount = {}

local MAX_IN_FLIGHT = 60e6
local IN_FLIGHT_GRAIN = 1e6
local REFRESH_TIMEOUT = 1e6
local PROBE_EVERY = 300e6

ProviderCount.IN_FLIGHT_GRAIN = IN_FLIGHT_GRAIN

-- Drops what has expired. A count that expires with less than `low` left must be refreshed.
function ProviderCount.advance(count, low)
    Log.pop_ended(count.flying)
    if count.seen and count.seen["until"] <= Batch.now then
        count.wants_scout = ProviderCount.ceiling(count) < low
        count.seen = nil
    end
end

-- How much longer calls wait for the count to be refreshed, at most.
function ProviderCount.refresh_wait(count)
    return (count.scouting_until or 0) > Batch.now and count.scouting_until - Batch.now or nil
end

-- How long until a call may go to check the count. Nil if its reset is known.
function ProviderCount.probe_wait(count)
    local seen = count.seen
    if seen and not seen.span_stated and seen.resets_at == 0 then
        return Batch.time_to(math.max(seen.received, seen.probed or 0) + PROBE_EVERY)
    end
end

function ProviderCount.cancel_probe(count, admitted)
    if count.seen and count.seen.probed == admitted then
        count.seen.probed = nil
    end
end

-- Forgets the count, so that the next call goes alone to refresh it. Returns `others`.
function ProviderCount.clear(count)
    local others = count.others or {}
    count.wants_scout = count.wants_scout or count.seen ~= nil
    count.seen, count.others = nil, nil
    return others
end

-- What the provider's count leaves, after calls in flight.
function ProviderCount.ceiling(count)
    return count.seen and count.seen.remaining - Usage.total(count.flying.usage)
end

function ProviderCount.idle_at(count)
    return math.max(count.flying.last, count.seen and count.seen["until"] or 0)
end

function ProviderCount.start_call(count, amount)
    if count.wants_scout then
        count.wants_scout, count.scouting_until = nil, Batch.after(REFRESH_TIMEOUT)
    end
    if ProviderCount.probe_wait(count) == 0 then
        count.seen.probed = Batch.now
    end
    local ends = Batch.after(MAX_IN_FLIGHT)
    Log.add(count.flying, ends, Usage.SHARED, amount, IN_FLIGHT_GRAIN)
    return ends
end

function ProviderCount.finish_call(count, amount, ends)
    Log.remove(count.flying, ends, Usage.SHARED, amount, IN_FLIGHT_GRAIN)
end

function ProviderCount.deduct(count, amount)
    if count.seen then
        count.seen.remaining = math.max(count.seen.remaining - amount, -1e18)
    end
end

-- Returns whether the observation is the newest known.
function ProviderCount.observe(count, new)
    local ends, seen = Batch.after(new.lasts), count.seen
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
    count.seen = {
        remaining = new.remaining,
        ["until"] = ends,
        received = Batch.now,
        resets_at = new.resets_at,
        dated = new.dated,
        span_stated = new.reset_stated and new.resets_at == 0 or nil,
    }
    count.wants_scout, count.scouting_until = nil, nil
    return true
end

return ProviderCount
