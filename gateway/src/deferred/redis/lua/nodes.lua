-- Which node sends each backlog. That keeps its calls in order; that each is sent once does not
-- rest on it.

-- `summoned` lists the other nodes that have new mail.
local Nodes = { summoned = {} }

local key, request = Calls.key, Calls.request
local me = request.node

-- As it is kept among a node's backlogs and in its mail.
function Nodes.name(backlog)
    return backlog.provider .. " " .. backlog.backlog
end

-- Whatever a node takes on, it takes under a lease.
function Nodes.renew()
    redis.call("ZADD", key("nodes"), Calls.digits(request.now + request.lease), me)
end

local function adopt(name)
    Nodes.renew()
    redis.call("HSET", key("owners"), name, me)
    redis.call("SADD", key("owned", me), name)
    return me
end

-- A backlog that has no node becomes this one's.
function Nodes.owner(name)
    return redis.call("HGET", key("owners"), name) or adopt(name)
end

-- Has the node that sends a backlog look at it again.
function Nodes.tell(name)
    local owner = Nodes.owner(name)
    if redis.call("SADD", key("mail", owner), name) == 1 and owner ~= me then
        table.insert(Nodes.summoned, owner)
    end
end

function Nodes.release(name)
    redis.call("HDEL", key("owners"), name)
    redis.call("SREM", key("owned", me), name)
end

-- Takes over up to `most` of a dead node's backlogs. Returns how many.
function Nodes.inherit(node, most)
    local names = redis.call("SPOP", key("owned", node), most)
    for _, name in ipairs(names) do
        adopt(name)
        Nodes.tell(name)
    end
    return #names
end

function Nodes.forget(node)
    redis.call("ZREM", key("nodes"), node)
    redis.call("HDEL", key("fences"), node)
    redis.call("DEL", key("mail", node))
end

return Nodes
