-- The history's steps. A day is a hash of segments by their ids. ARGV[1] is the step, KEYS[1] the day.

local step, day = ARGV[1], KEYS[1]

-- ARGV[2] to ARGV[4] are the segment's id, its bytes, and the second at which its day is dropped.
local function store()
    redis.call("HSET", day, ARGV[2], ARGV[3])
    redis.call("EXPIREAT", day, ARGV[4])
end

if step == "append" then
    -- A node sends a segment again if it got no answer. The first may have been merged since, so its
    -- id would not show that, but the node's number for it does.
    local last = KEYS[2]
    if tonumber(redis.call("GET", last) or 0) < tonumber(ARGV[5]) then
        store()
        redis.call("SET", last, ARGV[5], "EX", 7 * 86400)
    end
    return {}
elseif step == "replace" then
    local old = { unpack(ARGV, 5) }
    for _, id in ipairs(old) do
        if redis.call("HEXISTS", day, id) == 0 then
            return {}
        end
    end
    store()
    redis.call("HDEL", day, unpack(old))
    return {}
elseif step == "list" then
    local sizes = {}
    for _, id in ipairs(redis.call("HKEYS", day)) do
        sizes[#sizes + 1] = { id, redis.call("HSTRLEN", day, id) }
    end
    return sizes
elseif #ARGV > 1 then
    return redis.call("HMGET", day, unpack(ARGV, 2))
end
return redis.call("HVALS", day)
