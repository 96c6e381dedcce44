-- What all the steps of one run share: who asks, the store's time, and the provider's keys.
--
-- Times are microseconds and amounts are millionths of a unit. Both are whole numbers, and `..`
-- and `tostring` would round them: use `Batch.digits`.

local Batch = cmsgpack.unpack(ARGV[1])

Batch.NEVER = 9e15
-- A key outlives its use by this long, so that its place in an index is seldom rewritten. Keys
-- expire in real time, which says nothing of a time that the node supplies.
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

-- All of a provider's keys share one hash tag, and so one slot of a cluster.
function Batch.key(...)
    return KEYS[1] .. ":" .. table.concat({ ... }, ":")
end

function Batch.millis_to(time)
    return Batch.digits(math.ceil(Batch.time_to(time) / 1000) + 1)
end

-- Lists `member` in an index until after `idle_at`, and returns until when.
function Batch.enlist(index, member, idle_at)
    local kept = math.min(idle_at + SPARE, Batch.NEVER)
    redis.call("ZREMRANGEBYSCORE", index, "-inf", Batch.digits(Batch.now))
    redis.call("ZADD", index, Batch.digits(kept), member)
    local last = redis.call("ZRANGE", index, -1, -1, "WITHSCORES")[2]
    redis.call("PEXPIRE", index, Batch.millis_to(tonumber(last)))
    return kept
end

-- One page of an index, with the cursor of the next.
function Batch.page(index, cursor)
    local page = redis.call("ZSCAN", index, cursor, "COUNT", 100)
    local members = {}
    for at = 1, #page[2], 2 do
        members[#members + 1] = page[2][at]
    end
    return members, page[1]
end

function Batch.publish(kind, news)
    news.node, news.provider = Batch.node, Batch.provider
    redis.call("PUBLISH", Batch.channel, cmsgpack.pack({ [kind] = news }))
end

return Batch
