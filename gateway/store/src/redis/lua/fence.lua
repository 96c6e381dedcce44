-- Shuts nodes of format 1 out, once none is running. KEYS[1] is the hash of their heartbeats. A
-- string in its place makes each heartbeat fail, so such a node can never use the store.
--
-- Returns how many are running, and the string. ARGV[1] is the string to set if there is none, and
-- is empty if this run must only look.

local NODE_TIMEOUT = 10e6

if redis.call("TYPE", KEYS[1]).ok == "string" then
    return { 0, redis.call("GET", KEYS[1]) }
end
local time, running = redis.call("TIME"), 0
for _, stored in ipairs(redis.call("HVALS", KEYS[1])) do
    running = running + (time[1] * 1e6 + time[2] - cmsgpack.unpack(stored).seen <= NODE_TIMEOUT and 1 or 0)
end
if running > 0 or ARGV[1] == "" then
    return { running, "" }
end
redis.call("SET", KEYS[1], ARGV[1])
return { 0, ARGV[1] }
