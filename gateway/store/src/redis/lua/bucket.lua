-- The tokens that a bucket lacks. Mirrors budget/bucket.rs.

local Bucket = {}

local LONGEST_WAIT = 2 ^ 52

local function refill_per_micro(limit, lane)
    if limit.kind ~= "bucket" then
        return 0
    end
    local part = Usage.reserve_of(limit, lane)
    if part <= 0 then
        part = limit.shared
    end
    return limit.refill / limit.per * (part > 0 and part / limit.capacity or 1)
end

function Bucket.refill_to(deficit, limit, time)
    local elapsed = math.max(time - deficit.at, 0)
    deficit.at = math.max(deficit.at, time)
    for lane in pairs(deficit.lanes) do
        Usage.add(deficit.lanes, lane, -elapsed * refill_per_micro(limit, lane))
    end
end

-- What is lacking, on top of the `open` units.
function Bucket.usage(deficit, open)
    local usage = Usage.copy(open)
    for lane, lacking in pairs(deficit.lanes) do
        Usage.add(usage, lane, math.ceil(lacking))
    end
    return usage
end

function Bucket.time_to_fit(usage, claim)
    local function fits_after(micros)
        local later = {}
        for lane, used in pairs(usage) do
            Usage.add(later, lane, used - math.floor(micros * refill_per_micro(claim.limit, lane)))
        end
        return Usage.room(later, claim) >= claim.cost
    end
    local short, enough = 0, 1024
    while not fits_after(enough) do
        if enough >= LONGEST_WAIT then
            return nil
        end
        short, enough = enough, enough * 2
    end
    while enough - short > 1 do
        local middle = math.floor((short + enough) / 2)
        if fits_after(middle) then
            enough = middle
        else
            short = middle
        end
    end
    return enough + 1
end

function Bucket.time_to_fill(usage, limit)
    local longest = 0
    for lane, used in pairs(usage) do
        longest = math.max(longest, used / refill_per_micro(limit, lane))
    end
    return math.ceil(longest)
end

return Bucket
