-- Stored calls and the indexes that follow them. `Record` in wire.rs describes a call.
--
-- Times are microseconds. They are whole numbers, which `..` and `tostring` would round.

local Calls = {}

-- Who asks, when, and for what. See `Request` in wire.rs.
Calls.request = cmsgpack.unpack(ARGV[1])
Calls.STATES = { "waiting", "running", "done", "failed", "expired", "superseded", "cancelled", "unknown" }

local request = Calls.request

-- All keys share one hash tag, and so one slot of a cluster. `keys` in mod.rs declares them.
function Calls.key(name)
    return KEYS[1] .. ":" .. name
end

local key = Calls.key

-- The name of a set in `Sets`.
function Calls.set(...)
    return table.concat({ ... }, ":")
end

local set = Calls.set

function Calls.digits(number)
    return string.format("%d", number)
end

local digits = Calls.digits

function Calls.is_open(state)
    return state == "waiting" or state == "running"
end

Calls.HELD = "credential_rejected"

function Calls.is_held(call)
    return call.state == "waiting" and call.reason == Calls.HELD
end

function Calls.load(reference)
    local stored = reference and redis.call("HGET", key("calls"), reference)
    return stored and cmsgpack.unpack(stored) or nil
end

-- The call that has this idempotency or supersede key.
function Calls.with_key(name)
    return Calls.load(name and redis.call("HGET", key("keys"), name))
end

function Calls.load_all(references)
    local calls = {}
    for _, reference in ipairs(references) do
        calls[#calls + 1] = Calls.load(reference)
    end
    return calls
end

-- Up to `most` of the calls in a set, from the first whose rank is over `after`.
function Calls.first(name, most, after)
    return Calls.load_all(Sets.lowest(name, most, after))
end

function Calls.waiting_with(credential, after, most)
    return Calls.first(set("credential", credential), most, after)
end

function Calls.count(provider, state)
    return Sets.count(set("state", provider, state))
end

-- A content has a key of its own, since it may be large. So only a step that names its call can use it.
function Calls.set_content(reference, content)
    redis.call("SET", key("content:" .. reference), content)
    redis.call("SREM", key("discarded"), reference)
end

function Calls.content(reference)
    local is_discarded = redis.call("SISMEMBER", key("discarded"), reference) == 1
    return not is_discarded and redis.call("GET", key("content:" .. reference)) or nil
end

-- If this step does not name the call, a later round of maintenance deletes its content.
function Calls.discard_content(reference)
    local content = key("content:" .. reference)
    if KEYS[#KEYS] == content then
        redis.call("DEL", content)
    else
        redis.call("SADD", key("discarded"), reference)
    end
end

function Calls.delete_discarded(reference)
    if redis.call("SREM", key("discarded"), reference) == 1 then
        redis.call("UNLINK", key("content:" .. reference))
    end
end

function Calls.bytes(provider)
    return tonumber(redis.call("HGET", key("bytes"), provider)) or 0
end

-- Lists the call wherever its present state belongs, or with a `sign` of -1 removes it from those lists.
local function index(call, sign)
    local function rank(name, number)
        (sign > 0 and Sets.add or Sets.remove)(name, call.reference, number)
    end
    local function add(hash, field, amount)
        local sum = redis.call("HINCRBY", hash, field, digits(sign * amount))
        if sum == 0 then
            redis.call("HDEL", hash, field)
        end
        return sum
    end
    local function set_due(time)
        if sign > 0 then
            redis.call("ZADD", key("due"), digits(time), call.reference)
        else
            redis.call("ZREM", key("due"), call.reference)
        end
    end
    rank(set("state", call.provider, call.state), call.serial)
    add(key("bytes"), call.provider, call.size + request.overhead)
    if Calls.is_open(call.state) then
        add(KEYS[1], "open", 1)
    else
        set_due(call.ended + call.keep)
        local owner = call.owner or "caller=" .. cjson.decode(call.about).caller
        if call.end_number and owner ~= "" then
            rank(set("ended", owner), call.end_number)
        end
    end
    if call.state == "waiting" then
        set_due(call.deadline)
        rank(Calls.is_held(call) and set("held", call.provider) or set("backlog", call.backlog), call.serial)
        if call.credential then
            rank(set("credential", call.credential), call.serial)
        end
        local size = add(key("backlog-sizes"), set(call.provider, call.backlog), 1)
        Sets.remove(set("backlogs", call.provider), call.backlog, size - sign)
        if size > 0 then
            Sets.add(set("backlogs", call.provider), call.backlog, size)
        end
        if call.setbacks > 0 then
            rank(set("put-back", call.provider), call.eligible)
        end
    elseif call.state == "running" then
        rank(set("running", call.sender), call.serial)
    end
    if call.review then
        rank(set("review", call.provider), call.serial)
    end
end

function Calls.save(call)
    redis.call("HSET", key("calls"), call.reference, cmsgpack.pack(call))
    index(call, 1)
end

-- `edit` changes the call's fields.
function Calls.update(call, edit)
    index(call, -1)
    edit()
    Calls.save(call)
end

function Calls.forget(call)
    index(call, -1)
    redis.call("HDEL", key("calls"), call.reference)
    if call.size > 0 then
        Calls.discard_content(call.reference)
    end
    if call.idempotency_key then
        redis.call("HDEL", key("keys"), call.idempotency_key)
    end
end

return Calls
