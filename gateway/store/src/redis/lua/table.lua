-- Values that each end at their own time. A table is a hash, and a sorted set of its fields by end.
--
-- A script must declare its keys, and cannot know beforehand which scopes it will meet. So a scope is
-- a field and not a key, and it is removed here, since Redis 7.0 expires only keys. `ShardKeys` in
-- keys.rs declares the tables that a run uses.

local Table = {}

-- A value outlives its use by this long, so that its entry in the index is seldom rewritten. Keys
-- expire in real time, so on a virtual clock it gets an hour.
local SPARE = Batch.is_virtual and 3600e6 or 5e6
-- A run removes this many ended values from a table, and two more for each that it has listed.
local LEAST_SWEPT = 16
local now, digits = Batch.now, Batch.digits

-- By table: how many values this run has listed, what cleans up after one that has ended, and whether
-- it is known to be empty.
local listed, cleaners, is_empty = {}, {}, {}

function Table.key(name)
    return Batch.prefix .. name
end

function Table.index(name)
    return Batch.prefix .. "index:" .. name
end

-- Nil if there is none. A value that has ended may still be there.
function Table.get(name, field)
    return redis.call("HGET", Table.key(name), field) or nil
end

function Table.is_empty(name)
    if is_empty[name] == nil then
        is_empty[name] = redis.call("EXISTS", Table.key(name)) == 0
    end
    return is_empty[name]
end

function Table.set(name, field, value)
    is_empty[name] = false
    redis.call("HSET", Table.key(name), field, value)
end

-- Keeps `field` until after `idle_at`, and returns until when.
function Table.keep(name, field, idle_at, clean_up)
    local kept = math.min(idle_at + SPARE, Batch.NEVER)
    redis.call("ZADD", Table.index(name), digits(kept), field)
    listed[name], cleaners[name] = (listed[name] or 0) + 1, clean_up
    return kept
end

function Table.count(name)
    return redis.call("ZCOUNT", Table.index(name), "(" .. digits(now), "+inf")
end

-- One `Page`: what `read` gives for each field that has not ended, where that is not nil.
function Table.page(name, cursor, size, read)
    local page, items = redis.call("ZSCAN", Table.index(name), cursor, "COUNT", size), {}
    for i = 1, #page[2], 2 do
        if tonumber(page[2][i + 1]) > now then
            items[#items + 1] = read(page[2][i])
        end
    end
    return { items = items, next = page[1] }
end

local function sweep(name, most)
    local index = Table.index(name)
    local ended = redis.call("ZRANGEBYSCORE", index, "-inf", digits(now), "LIMIT", 0, most)
    for _, field in ipairs(cleaners[name] and ended or {}) do
        cleaners[name](name, field)
    end
    if #ended > 0 then
        redis.call("HDEL", Table.key(name), unpack(ended))
        redis.call("ZREM", index, unpack(ended))
    end
end

-- Comes after all writes. A table that is no longer written to expires whole.
function Table.finish()
    for name, count in pairs(listed) do
        sweep(name, math.min(LEAST_SWEPT + 2 * count, 1000))
        local last = redis.call("ZRANGE", Table.index(name), "-1", "-1", "WITHSCORES")[2]
        local millis = Batch.millis_to(tonumber(last))
        redis.call("PEXPIRE", Table.index(name), millis)
        redis.call("PEXPIRE", Table.key(name), millis)
    end
end

return Table
