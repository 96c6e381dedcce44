-- What all the operations of one run share: the node, the store's time, and the partition's keys.
-- `Batch` in wire.rs describes the fields.
--
-- Times are microseconds and amounts are millionths of a unit. Both are whole numbers, and `..`
-- and `tostring` would round them: use `Batch.digits`.

local Batch = cmsgpack.unpack(ARGV[1])

Batch.NEVER = 9e15
-- A key outlives its use by this long, so that its entry in an index is seldom rewritten. Keys
-- expire in real time, so on a test's time they get an hour.
local SPARE = Batch.now and 3600e6 or 5e6

if not Batch.now then
    local time = redis.call("TIME")
    Batch.now = time[1] * 1e6 + time[2]
end

function Batch.digits(number)
    return string.format("%d", number)
end

function Batch.after(span)
    return math.min(Batch.now + span, Batch.NEVER)
end

function Batch.time_to(time)
    return math.max(time - Batch.now, 0)
end

-- All of a partition's keys share one hash tag, and so one slot of a cluster.
function Batch.key(...)
    return KEYS[1] .. ":" .. table.concat({ ... }, ":")
end

-- The value under `key`, or nil.
function Batch.read(key)
    local stored = redis.call("GET", key)
    return stored and cmsgpack.unpack(stored) or nil
end

function Batch.millis_to(time)
    return Batch.digits(math.ceil(Batch.time_to(time) / 1000) + 1)
end

-- Lists `member` in an index until after `idle_at`, and returns until when.
function Batch.add_to_index(index, member, idle_at)
    local kept = math.min(idle_at + SPARE, Batch.NEVER)
    redis.call("ZREMRANGEBYSCORE", index, "-inf", Batch.digits(Batch.now))
    redis.call("ZADD", index, Batch.digits(kept), member)
    local last = redis.call("ZRANGE", index, -1, -1, "WITHSCORES")[2]
    redis.call("PEXPIRE", index, Batch.millis_to(tonumber(last)))
    return kept
end

-- One `Page` of an index: what `read` gives for each member, where that is not nil.
function Batch.page(index, cursor, read)
    local page, items = redis.call("ZSCAN", index, cursor, "COUNT", 100), {}
    for i = 1, #page[2], 2 do
        items[#items + 1] = read(page[2][i])
    end
    return { items = items, next = page[1] }
end

function Batch.publish(kind, message)
    message.node, message.provider = Batch.node, Batch.partition
    redis.call("PUBLISH", Batch.channel, cmsgpack.pack({ [kind] = message }))
end

return Batch
