-- Named sets of texts, each in order of a whole number: its rank.
--
-- A script must declare its keys, and cannot know beforehand which sets it will meet. So all of them
-- are in one sorted set, which orders its members as text: the set's name, the rank, and the text.

local Sets = {}

local KEY = KEYS[1] .. ":sets"
local RANK_DIGITS = 16

local function start(name, rank)
    return name .. "\0" .. string.format("%016d", rank)
end

local function past(name)
    return "(" .. name .. "\1"
end

local function texts(name, members)
    for index, member in ipairs(members) do
        members[index] = member:sub(#name + RANK_DIGITS + 2)
    end
    return members
end

-- Returns whether it is new.
function Sets.add(name, text, rank)
    return redis.call("ZADD", KEY, 0, start(name, rank or 0) .. text) == 1
end

-- `rank` must be the one that it was added with.
function Sets.remove(name, text, rank)
    redis.call("ZREM", KEY, start(name, rank or 0) .. text)
end

function Sets.count(name)
    return redis.call("ZLEXCOUNT", KEY, "[" .. start(name, 0), past(name))
end

-- Up to `most` texts, lowest rank first. With `after`, only those of a higher rank.
function Sets.lowest(name, most, after)
    local from = "[" .. start(name, math.max((after or -1) + 1, 0))
    return texts(name, redis.call("ZRANGEBYLEX", KEY, from, past(name), "LIMIT", 0, most))
end

function Sets.highest(name, most)
    return texts(name, redis.call("ZREVRANGEBYLEX", KEY, past(name), "[" .. start(name, 0), "LIMIT", 0, most))
end

-- Removes and returns up to `most` texts of a set without ranks.
function Sets.pop(name, most)
    local found = Sets.lowest(name, most)
    for _, text in ipairs(found) do
        Sets.remove(name, text)
    end
    return found
end

function Sets.clear(name)
    redis.call("ZREMRANGEBYLEX", KEY, "[" .. start(name, 0), past(name))
end

return Sets
