-- The tokens that a bucket lacks. Mirrors budget/bucket.rs.
--
-- The stored field `deficit.lanes` maps each reserve id to what it lacks.

local Bucket = {}

local LONGEST_WAIT = 2 ^ 52

local function refill_per_micro(limit, reserve_id)
    if limit.kind ~= "bucket" or reserve_id == Usage.FOR_SILENT then
        return 0
    end
    local part = Usage.reserve_of(limit, reserve_id)
    if part <= 0 then
        part = limit.shared
    end
    return limit.refill / limit.per * (part > 0 and part / limit.capacity or 1) * Meter.pace(limit)
end

function Bucket.refill_to(deficit, limit, time)
    local elapsed = math.max(time - deficit.at, 0)
    deficit.at = math.max(deficit.at, time)
    for reserve_id in pairs(deficit.lanes) do
        Usage.add(deficit.lanes, reserve_id, -elapsed * refill_per_micro(limit, reserve_id))
    end
end

-- The lacking tokens plus `open`: the units that have not begun to refill.
function Bucket.usage(deficit, open)
    local usage = Usage.copy(open)
    for reserve_id, lacking in pairs(deficit.lanes) do
        Usage.add(usage, reserve_id, math.ceil(lacking))
    end
    return usage
end

function Bucket.time_to_fit(usage, claim)
    local function fits_after(micros)
        local later = {}
        for reserve_id, used in pairs(usage) do
            local refilled = math.floor(micros * refill_per_micro(claim.limit, reserve_id))
            Usage.add(later, reserve_id, used - refilled)
        end
        return Usage.available(later, claim) >= claim.cost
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
    for reserve_id, used in pairs(usage) do
        longest = math.max(longest, used / refill_per_micro(limit, reserve_id))
    end
    return math.ceil(longest)
end

return Bucket
