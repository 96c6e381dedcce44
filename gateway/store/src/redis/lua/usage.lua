-- How much of a limit is in use: a table from reserve id to amount.
-- Mirrors budget/usage.rs.

-- `FOR_SILENT` stands for no reserve, but for what is kept for silent nodes.
local Usage = { SHARED = 0, FOR_SILENT = -1 }

function Usage.total(usage)
    local total = 0
    for _, amount in pairs(usage) do
        total = total + amount
    end
    return total
end

function Usage.copy(usage)
    local copy = {}
    for reserve_id, amount in pairs(usage) do
        copy[reserve_id] = amount
    end
    return copy
end

-- A negative amount is taken off.
function Usage.add(usage, reserve_id, amount)
    local sum = (usage[reserve_id] or 0) + amount
    usage[reserve_id] = sum > 0 and sum or nil
end

-- Lowers each amount to what `most` has for the same reserve.
function Usage.limit_to(usage, most)
    for reserve_id, amount in pairs(usage) do
        usage[reserve_id] = most[reserve_id] and math.min(amount, most[reserve_id])
    end
end

-- As a list of pairs, in which no amount is too large for a node to read.
function Usage.list(usage)
    local list = {}
    for reserve_id, amount in pairs(usage) do
        list[#list + 1] = { reserve_id, math.min(amount, 1e18) }
    end
    return list
end

function Usage.reserve_of(limit, reserve_id)
    for _, reserve in ipairs(limit.reserves) do
        if reserve[1] == reserve_id then
            return reserve[2]
        end
    end
    return 0
end

function Usage.unspent(usage, limit, reserve_id)
    return math.max(Usage.reserve_of(limit, reserve_id) - (usage[reserve_id] or 0), 0)
end

-- What `claim` may take. `ceiling` is what the provider says is left.
function Usage.available(usage, claim, ceiling)
    local limit = claim.limit
    local free = limit.capacity - Usage.total(usage)
    free = ceiling and ceiling < free and ceiling or free
    if #limit.reserves == 0 then
        return free > claim.headroom and free - claim.headroom or free < 0 and free or 0
    end
    local promised = 0
    for _, reserve in ipairs(limit.reserves) do
        promised = promised + Usage.unspent(usage, limit, reserve[1])
    end
    local shared = math.max(free - promised - claim.headroom, 0)
    return math.min(free, Usage.unspent(usage, limit, claim.reserve_id) + shared)
end

function Usage.reserved_part(usage, claim, amount)
    if claim.reserve_id == Usage.SHARED then
        return 0
    elseif claim.limit.shared == 0 then
        return amount
    end
    return math.min(amount, Usage.unspent(usage, claim.limit, claim.reserve_id))
end

return Usage
