-- Stored calls and the indexes that follow them. `Record` in wire.rs describes a call.
--
-- Times are microseconds. They are whole numbers, which `..` and `tostring` would round.

local Calls = {}

-- Who asks, when, and for what. See `Request` in wire.rs.
Calls.request = cmsgpack.unpack(ARGV[1])
Calls.STATES = { "waiting", "running", "done", "failed", "expired", "superseded", "cancelled", "unknown" }

local request = Calls.request

-- All keys share one hash tag, and so one slot of a cluster.
function Calls.key(...)
    return KEYS[1] .. ":" .. table.concat({ ... }, ":")
end

local key = Calls.key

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
    local stored = reference and redis.call("GET", key("call", reference))
    return stored and cmsgpack.unpack(stored) or nil
end

-- The call that has this idempotency or supersede key.
function Calls.with_key(name)
    return Calls.load(name and redis.call("HGET", key("keys"), name))
end

-- Up to `most` of the calls in `set` whose score is over `after`. A node of an earlier release does not
-- know this set, so what it has left there is removed.
local function listed(set, after, most, belongs)
    local references = redis.call("ZRANGEBYSCORE", set, "(" .. digits(after), "+inf", "LIMIT", 0, most)
    local calls = {}
    for _, reference in ipairs(references) do
        local call = Calls.load(reference)
        if call and belongs(call) then
            calls[#calls + 1] = call
        else
            redis.call("ZREM", set, reference)
        end
    end
    return (#calls < #references) and listed(set, after, most, belongs) or calls
end

function Calls.ended(owner, after, most)
    return listed(key("ended", owner), after, most, function()
        return true
    end)
end

function Calls.waiting_with(credential, after, most)
    return listed(key("credential", credential), after, most, function(call)
        return call.state == "waiting"
    end)
end

function Calls.count(provider, state)
    return redis.call("ZCARD", key("state", provider, state))
end

function Calls.bytes(provider)
    return tonumber(redis.call("HGET", key("bytes"), provider)) or 0
end

-- Lists the call wherever its present state belongs, or with a `sign` of -1 removes it from those lists.
local function index(call, sign)
    local function rank(set, score)
        if sign > 0 then
            redis.call("ZADD", set, digits(score), call.reference)
        else
            redis.call("ZREM", set, call.reference)
        end
    end
    local function add(hash, field, amount)
        if redis.call("HINCRBY", hash, field, digits(sign * amount)) == 0 then
            redis.call("HDEL", hash, field)
        end
    end
    rank(key("state", call.provider, call.state), call.serial)
    add(key("bytes"), call.provider, call.size + request.overhead)
    if Calls.is_open(call.state) then
        add(KEYS[1], "open", 1)
    else
        rank(key("due"), call.ended + call.keep)
        local owner = call.owner or "caller=" .. cjson.decode(call.about).caller
        if call.end_number and owner ~= "" then
            rank(key("ended", owner), call.end_number)
        end
    end
    if call.state == "waiting" then
        local backlogs = key("backlogs", call.provider)
        rank(key("due"), call.deadline)
        rank(Calls.is_held(call) and key("held", call.provider) or key("backlog", call.backlog), call.serial)
        if call.credential then
            rank(key("credential", call.credential), call.serial)
        end
        if tonumber(redis.call("ZINCRBY", backlogs, sign, call.backlog)) == 0 then
            redis.call("ZREM", backlogs, call.backlog)
        end
        if call.setbacks > 0 then
            rank(key("put-back", call.provider), call.eligible)
        end
    elseif call.state == "running" then
        rank(key("running", call.sender), call.serial)
    end
    if call.review then
        rank(key("review", call.provider), call.serial)
    end
end

function Calls.save(call)
    redis.call("SET", key("call", call.reference), cmsgpack.pack(call))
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
    redis.call("DEL", key("call", call.reference), key("content", call.reference))
    if call.idempotency_key then
        redis.call("HDEL", key("keys"), call.idempotency_key)
    end
end

return Calls
