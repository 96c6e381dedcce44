-- Which node sends each backlog. One owner keeps a backlog's calls in order. It is `mark_running`,
-- not ownership, that keeps a call from being sent twice.
--
-- A notice tells an owner that one of its backlogs has changed. Notices are kept under `mail`.

-- `notified` lists the other nodes that have new notices.
local Nodes = { notified = {} }

local key, set, request = Calls.key, Calls.set, Calls.request
local me = request.node

-- As it is kept among a node's backlogs and in its notices.
function Nodes.name(backlog)
    return backlog.provider .. " " .. backlog.backlog
end

-- Renews this node's lease. When a lease ends, another node takes over the backlogs and calls.
function Nodes.renew()
    redis.call("ZADD", key("nodes"), Calls.digits(request.now + request.lease), me)
end

local function own(name)
    Nodes.renew()
    redis.call("HSET", key("owners"), name, me)
    Sets.add(set("owned", me), name)
    return me
end

-- A backlog that has no node becomes this one's.
function Nodes.owner(name)
    return redis.call("HGET", key("owners"), name) or own(name)
end

-- Has the node that sends a backlog look at it again.
function Nodes.notify(name)
    local owner = Nodes.owner(name)
    if Sets.add(set("mail", owner), name) and owner ~= me then
        table.insert(Nodes.notified, owner)
    end
end

function Nodes.release(name)
    redis.call("HDEL", key("owners"), name)
    Sets.remove(set("owned", me), name)
end

-- Takes over up to `most` of a dead node's backlogs. Returns how many.
function Nodes.take_backlogs(node, most)
    local names = Sets.pop(set("owned", node), most)
    for _, name in ipairs(names) do
        own(name)
        Nodes.notify(name)
    end
    return #names
end

function Nodes.forget(node)
    redis.call("ZREM", key("nodes"), node)
    redis.call("HDEL", key("fences"), node)
    Sets.clear(set("mail", node))
end

return Nodes
