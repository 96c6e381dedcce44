-- Stores a node's heartbeat, and returns the other nodes. `Heartbeat` and `HeartbeatReply` in
-- wire.rs describe both ends.

local heartbeat = cmsgpack.unpack(ARGV[1])
local time = redis.call("TIME")
local now = time[1] * 1e6 + time[2]
if heartbeat.expires and now > heartbeat.expires then
    return redis.error_reply("LATE the request took too long to arrive")
end

-- A store that takes no writes, as when it is out of memory, is not back. A node that thought so
-- would stop using its share in vain, and calls in flight at that moment could count twice.
if not heartbeat.member then
    redis.call("HSET", KEYS[1], "probe", "")
    redis.call("HDEL", KEYS[1], "probe")
end

-- A silent node stays listed for as long as the others must leave it its share.
local function kept_for(member)
    return math.max(heartbeat.node_timeout, member.share and member.share.held_for or 0)
end

local members, own = {}, nil
local stored = redis.call("HGETALL", KEYS[1])
for index = 1, #stored, 2 do
    local member = cmsgpack.unpack(stored[index + 1])
    if member.node == heartbeat.node then
        own = member
    elseif now - member.seen > kept_for(member) then
        redis.call("HDEL", KEYS[1], member.node)
    else
        members[#members + 1] = member
    end
end

local forgotten = heartbeat.last_seen ~= nil and (not own or own.seen < heartbeat.last_seen)
if heartbeat.member and not forgotten then
    heartbeat.member.seen = now
    redis.call("HSET", KEYS[1], heartbeat.node, cmsgpack.pack(heartbeat.member))
    redis.call("PEXPIRE", KEYS[1], string.format("%d", 2 * kept_for(heartbeat.member) / 1000))
    -- The others must hear of a new policy at once, or they would undo the windows that it sets.
    if not heartbeat.last_seen or own.edition.revision ~= heartbeat.member.edition.revision then
        redis.call("PUBLISH", heartbeat.channel, cmsgpack.pack({ joined = { node = heartbeat.node } }))
    end
end
return cmsgpack.pack({ now = now, others = members, forgotten = forgotten })
