-- Amounts that each count until their own end. Mirrors budget/log.rs.
--
-- The entries are a sorted set, scored by end. The log itself is a small table in its meter, with
-- the sums by reserve and bounds on the first and last end, so no operation reads the whole set.

local Log = {}

local PAGE = 32
local digits = Batch.digits

function Log.new(key)
    -- Entries may have outlived an expired meter. They are not in the new log's sums, so they must go.
    redis.call("DEL", key)
    return { key = key, usage = {}, first = Batch.NEVER, last = 0 }
end

function Log.copy(log, key)
    redis.call("ZUNIONSTORE", key, 1, log.key)
    return { key = key, usage = Usage.copy(log.usage), first = log.first, last = log.last }
end

local function member(entry)
    return struct.pack(">dd", entry.reserve_id, entry.amount) .. entry.tag
end

local function read(command, log, from, to)
    local found, entries = redis.call(command, log.key, from, to, "WITHSCORES"), {}
    for index = 1, #found, 2 do
        local reserve_id, amount, rest = struct.unpack(">dd", found[index])
        local ends, tag = tonumber(found[index + 1]), found[index]:sub(rest)
        entries[#entries + 1] = { ends = ends, reserve_id = reserve_id, amount = amount, tag = tag }
    end
    return entries
end

-- Adds an entry, or moves the end of one that differs in nothing else. Returns whether it is new.
function Log.insert(log, entry)
    local new = redis.call("ZADD", log.key, digits(entry.ends), member(entry)) == 1
    if new then
        Usage.add(log.usage, entry.reserve_id, entry.amount)
    end
    log.first, log.last = math.min(log.first, entry.ends), math.max(log.last, entry.ends)
    return new
end

-- Returns whether the entry was there.
function Log.delete(log, entry)
    local found = redis.call("ZREM", log.key, member(entry)) == 1
    if found then
        Usage.add(log.usage, entry.reserve_id, -entry.amount)
    end
    return found
end

-- Takes out the entry of this reserve in the cell of `ends`, or gives an empty one.
local function take_out(log, ends, reserve_id, grain)
    local start = ends - math.fmod(ends, grain)
    local tag = digits(start)
    if start <= log.last then
        for _, entry in ipairs(read("ZRANGEBYSCORE", log, tag, digits(start + grain - 1))) do
            if entry.reserve_id == reserve_id then
                Log.delete(log, entry)
                return entry
            end
        end
    end
    return { ends = ends, reserve_id = reserve_id, amount = 0, tag = tag }
end

function Log.add(log, ends, reserve_id, amount, grain)
    if amount > 0 then
        local entry = take_out(log, ends, reserve_id, grain)
        entry.ends, entry.amount = math.max(entry.ends, ends), entry.amount + amount
        Log.insert(log, entry)
    end
end

function Log.remove(log, ends, reserve_id, amount, grain)
    if amount > 0 then
        local entry = take_out(log, ends, reserve_id, grain)
        entry.amount = entry.amount - amount
        if entry.amount > 0 then
            Log.insert(log, entry)
        end
    end
end

function Log.first_end(log)
    local first = read("ZRANGE", log, 0, 0)[1]
    return first and first.ends
end

-- Removes the entries that have ended and returns them, soonest first.
function Log.pop_ended(log)
    if log.first > Batch.now then
        return {}
    end
    local ended = read("ZRANGEBYSCORE", log, "-inf", digits(Batch.now))
    redis.call("ZREMRANGEBYSCORE", log.key, "-inf", digits(Batch.now))
    for _, entry in ipairs(ended) do
        Usage.add(log.usage, entry.reserve_id, -entry.amount)
    end
    log.first = Log.first_end(log) or Batch.NEVER
    if log.first == Batch.NEVER then
        log.usage = {}
    end
    return ended
end

-- The first entry, by end, for which `is_enough` holds.
function Log.find(log, is_enough)
    local from, count = 0, 2
    repeat
        local entries = read("ZRANGE", log, from, from + count - 1)
        for _, entry in ipairs(entries) do
            if is_enough(entry) then
                return entry
            end
        end
        local more = #entries == count
        from, count = from + count, PAGE
    until not more
end

-- In the form of `Log` in Rust.
function Log.export(log)
    local entries = {}
    for index, entry in ipairs(read("ZRANGE", log, 0, -1)) do
        entries[index] = { entry.ends, entry.reserve_id, math.min(entry.amount, 1e18) }
    end
    return { entries = entries, usage = Usage.list(log.usage) }
end

return Log
