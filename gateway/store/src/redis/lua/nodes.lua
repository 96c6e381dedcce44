-- The nodes that use this shard, as their heartbeats describe them. KEYS[1] is a hash with a
-- `Presence` (see wire.rs) for each node, and a summary of them all that spares most runs from
-- reading those.
--
-- Whatever nodes must hear of gets a stamp: a time that is later than every stamp before it. A node's
-- `heard` is a stamp up to which it has had every message.

local KEY, SUMMARY, now = KEYS[1], "", Batch.now
local stored = redis.call("HMGET", KEY, SUMMARY, Batch.node)
local summary = stored[1] and cmsgpack.unpack(stored[1]) or { 0, 0, 0, 0, 0, 0, 0, 0 }

local Nodes = {
    last_stamp = summary[1],
    -- The stamp of the last time that a node came, went, reconnected or changed its policy.
    version = summary[2],
    -- The least `heard` of the nodes that were not silent at the last heartbeat.
    heard = summary[3],
    -- Until this time no node is silent.
    all_live_until = summary[4],
    -- The sum of the fractions of a limit that the nodes would spend without Redis.
    shared = summary[5],
    longest_hold = summary[6],
    -- The last stamp that nodes were asked to confirm.
    asked = summary[7],
    count = summary[8],
    -- `SILENT_AFTER` in state/presence.rs.
    SILENT_AFTER = 2.5e6,
}

local all, is_changed, request = nil, false, nil

function Nodes.from_fields(name, fields)
    local node = {
        name = name,
        seen = fields[1],
        heard = fields[2],
        epoch = fields[3],
        parts = fields[4],
        held_for = fields[5],
        counts_for = fields[6],
    }
    node.is_silent, node.held_until = now >= node.seen + Nodes.SILENT_AFTER, node.seen + node.held_for
    return node
end

function Nodes.to_fields(node)
    return { node.seen, node.heard, node.epoch, node.parts, node.held_for, node.counts_for }
end

Nodes.own = stored[2] and Nodes.from_fields(Batch.node, cmsgpack.unpack(stored[2])) or nil
if Nodes.own and Nodes.own.epoch > Batch.epoch then
    Batch.refuse_as_late()
end

-- By name, this node included.
function Nodes.all()
    if not all then
        all = {}
        local fields = redis.call("HGETALL", KEY)
        for index = 1, #fields, 2 do
            local name = fields[index]
            all[name] = name ~= SUMMARY and Nodes.from_fields(name, cmsgpack.unpack(fields[index + 1])) or nil
        end
    end
    return all
end

function Nodes.stamp()
    Nodes.last_stamp, is_changed = math.max(now, Nodes.last_stamp + 1), true
    return Nodes.last_stamp
end

-- Has the nodes confirm soon that they have heard all of this run's messages. If a call waits for
-- that, it is `urgent`.
function Nodes.ask_to_confirm(urgent)
    request = request or {}
    request.urgent = request.urgent or urgent
end

-- Comes after all other messages.
function Nodes.finish()
    if request then
        Nodes.asked = Nodes.stamp()
        Batch.publish("confirm", { stamp = Nodes.asked, urgent = request.urgent })
    end
    if is_changed then
        local fields = {
            Nodes.last_stamp, Nodes.version, Nodes.heard, Nodes.all_live_until,
            Nodes.shared, Nodes.longest_hold, Nodes.asked, Nodes.count,
        }
        redis.call("HSET", KEY, SUMMARY, cmsgpack.pack(fields))
    end
end

return Nodes
