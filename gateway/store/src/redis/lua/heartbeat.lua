-- Stores a node's heartbeat, and returns the other nodes. `Heartbeat` and `HeartbeatReply` in
-- wire.rs describe both ends. KEYS[2] has each node's `Member`, which only nodes read.
-- luacheck: globals Nodes

local heartbeat, now = cmsgpack.unpack(ARGV[2]), Batch.now
local NODES, MEMBERS = KEYS[1], KEYS[2]
-- A node that another puts back may have sent this much later a heartbeat than the other knows of.
local MISSED_HEARTBEATS = 3e6
-- As in state/heartbeat.rs and state/presence.rs.
local DEAD_EPOCH, NODE_TIMEOUT = 2 ^ 50, 10e6

-- A store that takes no writes, as when it is out of memory, is not back. A node that thought so
-- would stop using its share in vain, and calls in flight at that moment could count twice.
if not heartbeat.presence then
    redis.call("HSET", MEMBERS, "probe", "")
    redis.call("HDEL", MEMBERS, "probe")
end

local nodes, own = Nodes.all(), Nodes.own
-- After a failover, the new primary's clock may be behind the old one's.
Nodes.last_stamp = math.max(Nodes.last_stamp, heartbeat.last_seen or 0)
local stamp = Nodes.stamp()

local function store(node)
    nodes[node.name] = Nodes.from_fields(node.name, Nodes.to_fields(node))
    redis.call("HSET", NODES, node.name, cmsgpack.pack(Nodes.to_fields(node)))
end

local function remove(name)
    nodes[name], Nodes.version = nil, stamp
    redis.call("HDEL", NODES, name)
    redis.call("HDEL", MEMBERS, name)
end

-- A node that may be cut off and spending its share must not be forgotten with the rest of the data.
local function put_back(known)
    for name, fields in pairs(known) do
        local node, kept = Nodes.from_fields(name, fields), nodes[name]
        if not kept or kept.seen < node.seen then
            node.held_for = node.held_for + (node.epoch > 0 and MISSED_HEARTBEATS or 0)
            node.heard, node.epoch, Nodes.version = kept and kept.heard or 0, 0, stamp
            store(node)
        end
    end
end

local is_lost = not own or own.epoch == 0 or own.seen < (heartbeat.last_seen or 0)
local forgotten = heartbeat.kind ~= "join" and heartbeat.last_seen ~= nil and is_lost
if forgotten and heartbeat.known then
    put_back(heartbeat.known)
end

for _, name in ipairs(heartbeat.dead) do
    local node = nodes[name]
    if node and heartbeat.last_seen then
        node.epoch = DEAD_EPOCH
    elseif node then
        -- The provider may go on with its calls for a while. What it may have spent of its share stays
        -- counted only if it would have stopped sharing.
        node.seen = math.min(node.seen, now - Nodes.SILENT_AFTER)
        node.held_for = math.min(node.held_for, NODE_TIMEOUT)
        node.parts = node.counts_for > 0 and node.parts or 0
    end
    if node then
        Nodes.version = stamp
        store(node)
    end
end

if heartbeat.kind == "leave" then
    remove(Batch.node)
elseif heartbeat.presence and not forgotten then
    local node = Nodes.from_fields(Batch.node, heartbeat.presence)
    node.seen = stamp
    store(node)
    if heartbeat.member then
        redis.call("HSET", MEMBERS, Batch.node, cmsgpack.pack(heartbeat.member))
        Nodes.version = stamp
    end
end

-- The others must hear of a new policy at once, or they would undo the windows that it sets.
if Nodes.version == stamp then
    Batch.publish("nodes_changed", {})
end

local heard_before, all_heard, last_kept, others = Nodes.heard, stamp, now, {}
Nodes.heard, Nodes.all_live_until, Nodes.shared, Nodes.longest_hold, Nodes.count = stamp, Batch.NEVER, 0, 0, 0
for name, node in pairs(nodes) do
    if now >= node.held_until + node.counts_for then
        remove(name)
    else
        others[name] = name ~= Batch.node and Nodes.to_fields(node) or nil
        last_kept = math.max(last_kept, node.held_until + node.counts_for)
        all_heard = now < node.held_until and math.min(all_heard, node.heard) or all_heard
        Nodes.heard = node.is_silent and Nodes.heard or math.min(Nodes.heard, node.heard)
        Nodes.all_live_until = math.min(Nodes.all_live_until, node.seen + Nodes.SILENT_AFTER)
        Nodes.shared = Nodes.shared + (node.parts > 0 and 1 / node.parts or 0)
        Nodes.longest_hold, Nodes.count = math.max(Nodes.longest_hold, node.held_for), Nodes.count + 1
    end
end
if heard_before < Nodes.asked and heard_before < Nodes.heard then
    Batch.publish("confirmed", { by_live = Nodes.heard, by_all = all_heard })
end
Nodes.finish()
for _, key in ipairs(KEYS) do
    redis.call("PEXPIRE", key, Batch.millis_to(last_kept + Nodes.SILENT_AFTER))
end

local members
if heartbeat.version ~= Nodes.version then
    members = redis.call("HVALS", MEMBERS)
    for index, member in ipairs(members) do
        members[index] = cmsgpack.unpack(member)
    end
end
local list = {}
for name, fields in pairs(others) do
    list[#list + 1] = { name, fields }
end
local reply = {
    now = now,
    stamp = stamp,
    others = list,
    all_heard = all_heard,
    version = Nodes.version,
    members = members,
    forgotten = forgotten,
}
return { cmsgpack.pack(reply) }
