-- The log of writes and purges that every node applies to its cache.
--
-- KEYS[1] is a hash. `last` is the newest position, and the log has lost nothing after `whole_after`.
-- KEYS[2] is a sorted set of notices by position. A notice that is repeated moves to the end, so calls
-- to one URL take one place. Positions follow the clock, so none is used again after a failover.
--
-- ARGV is `append` and notices, which gives the positions before and after them; or `read` and a
-- position, which gives `whole_after`, `last`, the position reached and the notices up to there.

local MAX_NOTICES, PAGE, KEEP_SECONDS = 100000, 1000, 30 * 86400
local head, log = KEYS[1], KEYS[2]

local function digits(number)
  return string.format("%.0f", number)
end

local time = redis.call("TIME")
local now = time[1] * 1000000 + time[2]
local stored = redis.call("HMGET", head, "last", "whole_after")
local last, whole_after = tonumber(stored[1]) or now, tonumber(stored[2]) or now

local reply
if ARGV[1] == "append" then
  local before = last
  for index = 2, #ARGV do
    last = math.max(last + 1, now)
    redis.call("ZADD", log, digits(last), ARGV[index])
  end
  local excess = redis.call("ZCARD", log) - MAX_NOTICES
  if excess > 0 then
    local dropped = redis.call("ZPOPMIN", log, excess)
    whole_after = math.max(whole_after, tonumber(dropped[#dropped]))
  end
  reply = { before, last }
else
  local notices = redis.call("ZRANGEBYSCORE", log, "(" .. ARGV[2], "+inf", "LIMIT", 0, PAGE)
  local reached = #notices == PAGE and tonumber(redis.call("ZSCORE", log, notices[PAGE])) or last
  reply = { whole_after, last, reached, notices }
end

redis.call("HSET", head, "last", digits(last), "whole_after", digits(whole_after))
redis.call("EXPIRE", head, KEEP_SECONDS)
redis.call("EXPIRE", log, KEEP_SECONDS)
return reply
