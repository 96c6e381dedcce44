-- What all the operations of one run share: the node, the store's time, and the partition.
-- `Batch` in wire.rs describes the fields, in this order.
--
-- Times are microseconds and amounts are millionths of a unit. Both are whole numbers, and `..`
-- and `tostring` would round them: use `Batch.digits`.

local given = cmsgpack.unpack(ARGV[1])
local Batch = {
    node = given[1],
    epoch = given[2],
    parts = given[3],
    has_joined = given[4],
    partition = given[5],
    prefix = given[6],
    channel = given[7],
    timeout = given[8],
    expires = given[9],
    now = given[10],
    is_virtual = given[10] ~= nil,
    NEVER = 9e15,
}

if not Batch.now then
    local time = redis.call("TIME")
    Batch.now = time[1] * 1e6 + time[2]
end

-- The node has given up on these operations, and has gone on without them.
function Batch.refuse_as_late()
    error(redis.error_reply("LATE the request took too long to arrive"))
end

if Batch.now > Batch.expires then
    Batch.refuse_as_late()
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

function Batch.millis_to(time)
    return Batch.digits(math.ceil(Batch.time_to(time) / 1000) + 1)
end

function Batch.publish(kind, message)
    message.node, message.partition = Batch.node, Batch.partition
    redis.call("PUBLISH", Batch.channel, cmsgpack.pack({ [kind] = message }))
end

return Batch
