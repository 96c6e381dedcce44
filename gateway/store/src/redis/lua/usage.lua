-- How much of a limit is in use: a table from lane to amount. Mirrors budget/usage.rs.

local Usage = { SHARED = 0 }

function Usage.total(usage)
    local total = 0
    for _, amount in pairs(usage) do
        total = total + amount
    end
    return total
end

function Usage.copy(usage)
    local copy = {}
    for lane, amount in pairs(usage) do
        copy[lane] = amount
    end
    return copy
end

-- A negative amount is taken off.
function Usage.add(usage, lane, amount)
    local sum = (usage[lane] or 0) + amount
    usage[lane] = sum > 0 and sum or nil
end

-- As a list of pairs, in which no amount is too large for a node to read.
function Usage.list(usage)
    local list = {}
    for lane, amount in pairs(usage) do
        list[#list + 1] = { lane, math.min(amount, 1e18) }
    end
    return list
end

function Usage.reserve_of(limit, lane)
    for _, reserve in ipairs(limit.reserves) do
        if reserve[1] == lane then
            return reserve[2]
        end
    end
    return 0
end

function Usage.unspent(usage, limit, lane)
    return math.max(Usage.reserve_of(limit, lane) - (usage[lane] or 0), 0)
end

-- What `claim` may take. `ceiling` is what the provider says is left.
function Usage.room(usage, claim, ceiling)
    local limit = claim.limit
    local free = math.min(limit.capacity - Usage.total(usage), ceiling or math.huge)
    local promised = 0
    for _, reserve in ipairs(limit.reserves) do
        promised = promised + Usage.unspent(usage, limit, reserve[1])
    end
    local shared = math.max(free - promised - claim.headroom, 0)
    return math.min(free, Usage.unspent(usage, limit, claim.lane) + shared)
end

function Usage.reserved_part(usage, claim, amount)
    if claim.lane ~= Usage.SHARED and claim.limit.shared == 0 then
        return amount
    end
    return math.min(amount, Usage.unspent(usage, claim.limit, claim.lane))
end

return Usage
