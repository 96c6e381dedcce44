-- The nodes that share the store. `Report` and `Roll` in roster.rs describe both ends.

local report = cmsgpack.unpack(ARGV[1])
local time = redis.call("TIME")
local now = time[1] * 1e6 + time[2]
if report.expires and now > report.expires then
    return redis.error_reply("LATE the request took too long to arrive")
end

-- A store that takes no writes, as when it is out of memory, is not back. A node that thought so
-- would leave its share for nothing, and calls in flight at that moment could count twice.
if not report.member then
    redis.call("HSET", KEYS[1], "probe", "")
    redis.call("HDEL", KEYS[1], "probe")
end

local members, own = {}, nil
local stored = redis.call("HGETALL", KEYS[1])
for at = 1, #stored, 2 do
    local member = cmsgpack.unpack(stored[at + 1])
    if member.node == report.node then
        own = member
    elseif now - member.seen > report.lease then
        redis.call("HDEL", KEYS[1], member.node)
    else
        members[#members + 1] = member
    end
end

local forgotten = report.last_seen ~= nil and (not own or own.seen < report.last_seen)
if report.member and not forgotten then
    report.member.seen = now
    redis.call("HSET", KEYS[1], report.node, cmsgpack.pack(report.member))
    redis.call("PEXPIRE", KEYS[1], string.format("%d", 2 * report.lease / 1000))
    if not report.last_seen then
        redis.call("PUBLISH", report.channel, cmsgpack.pack({ joined = { node = report.node } }))
    end
end
return cmsgpack.pack({ now = now, others = members, forgotten = forgotten })
