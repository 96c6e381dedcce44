-- Adds an incident, and drops those that are too old or too many.

local entry, oldest_id, most, seconds = unpack(ARGV)
redis.call("ZADD", KEYS[1], 0, entry)
redis.call("ZREMRANGEBYLEX", KEYS[1], "-", "(" .. oldest_id)
redis.call("ZREMRANGEBYRANK", KEYS[1], 0, -most - 1)
redis.call("EXPIRE", KEYS[1], seconds)
