-- Keeps free the concurrency slots that each node would use if it were cut off from Redis.
--
-- A node may count on an equal part of the slots. For another to hold more than its own part, nodes
-- that do not need theirs must be allotted less, and must confirm that they have heard so. A meter's
-- `allotted` then has each node's `slots`. `before` has what a node may count on until it has heard of
-- the stamp `at`. Nodes keep to those amounts until all have heard past `lasts`, so they are published
-- again for as long as any node holds more than its part.

local Allotments = {}

local ONE = 1e6
-- A node that holds more than its part renews that each second, before its heartbeat.
local REPEAT_AFTER, LASTS = 1e6, 3e6
-- Nodes get their whole parts back as soon as no slot is held. But the next burst must then wait for
-- their confirmation again, so that happens only this often.
local RESTORE_GAP = 250e3
local now = Batch.now

local function part_of(limit, parts)
    local part = parts > 0 and math.floor(limit.capacity / parts) or 0
    return limit.whole and part - math.fmod(part, ONE) or part
end

local function announced(meter, node)
    local part, allotted = part_of(meter.limit, node.parts), meter.allotted
    return allotted and math.min(allotted.slots[node.name] or 0, part) or part
end

-- The most that `node` may believe itself to have.
local function believed(meter, node)
    local part, allotted = part_of(meter.limit, node.parts), meter.allotted
    if not allotted or math.max(now, Nodes.last_stamp) >= allotted.lasts then
        return part
    end
    local before = node.heard < allotted.at and (allotted.before[node.name] or part) or 0
    return math.max(announced(meter, node), math.min(before, part))
end

local function sharers()
    local list = {}
    for _, node in pairs(Nodes.all()) do
        list[#list + 1] = node.parts > 0 and now < node.held_until and node or nil
    end
    return list
end

local function unused(meter, node, slots)
    return math.max(slots - Slots.held_by(meter, node.name), 0)
end

local function is_within_part(meter, more)
    return Slots.held_by(meter, Batch.node) + more <= part_of(meter.limit, Batch.parts)
end

-- `slots_of` gives each node's new amount.
local function allot(meter, slots_of)
    local slots, before, is_lowered = {}, {}, nil
    for _, node in ipairs(sharers()) do
        local part, old = part_of(meter.limit, node.parts), believed(meter, node)
        -- A node that has its whole part has a larger one if the limit is raised.
        slots[node.name], before[node.name] = slots_of(node), old < part and old or nil
        is_lowered = is_lowered or slots[node.name] < part
    end
    local at = Nodes.stamp()
    meter.allotted = { slots = slots, before = before, at = at, lasts = at + LASTS, is_lowered = is_lowered }
    meter.has_news = true
end

-- What must stay free for the silent nodes, and when the first of them stops counting.
function Allotments.for_silent(meter)
    local amount, ends = 0, Batch.NEVER
    for _, node in ipairs(sharers()) do
        if node.is_silent and node.name ~= Batch.node then
            amount = amount + unused(meter, node, believed(meter, node))
            ends = math.min(ends, node.held_until)
        end
    end
    return amount, ends
end

-- Whether the claim takes only what is kept for this node, and so need not wait its turn.
function Allotments.covers(meter, claim)
    local slots = meter.allotted and (meter.allotted.slots[Batch.node] or 0) or math.huge
    return is_within_part(meter, claim.cost) and Slots.held_by(meter, Batch.node) + claim.cost <= slots
end

-- A node keeps its slots if it has a call waiting that could take one now, and that is as urgent.
local function waiter_of(meter, node, claim)
    local waiter = meter.places and meter.places[node.name]
    if waiter and waiter.headroom <= claim.headroom then
        local its = { limit = meter.limit, reserve_id = waiter.reserve_id, headroom = waiter.headroom }
        local kept = unused(meter, node, announced(meter, node))
        return math.min(Usage.available(meter.log.usage, its), kept) >= waiter.cost and waiter or nil
    end
end

-- For a claim that fits. Nil if it may go. Otherwise a wait for other nodes' calls, or "unconfirmed".
function Allotments.check(meter, claim)
    if not meter.allotted and is_within_part(meter, claim.cost) then
        return nil
    end
    local spare = meter.limit.capacity - Usage.total(Meter.counted(meter)) - claim.cost
    local if_believed, if_announced, idle, idle_count, lapses = spare, spare, {}, 0, Batch.NEVER
    for _, node in ipairs(sharers()) do
        if node.name ~= Batch.node and not node.is_silent then
            local waiter, kept = waiter_of(meter, node, claim), unused(meter, node, announced(meter, node))
            if_believed = if_believed - unused(meter, node, believed(meter, node))
            if_announced = if_announced - kept
            if waiter then
                spare, lapses = spare - kept, math.min(lapses, waiter.lapses)
            elseif kept > 0 then
                idle[node.name], idle_count = true, idle_count + 1
            end
        end
    end
    if if_believed >= 0 then
        return nil
    elseif spare < 0 then
        return { known = false, span = lapses - now }
    elseif if_announced < 0 or now >= meter.allotted.lasts then
        -- Each idle node keeps half of what is left for it, so few rounds fill a large limit.
        local left = math.ceil(math.floor(spare / math.max(idle_count, 1) / ONE) / 2) * ONE
        allot(meter, function(node)
            local most = idle[node.name] and Slots.held_by(meter, node.name) + left or math.huge
            return math.min(announced(meter, node), most)
        end)
    end
    Nodes.ask_to_confirm(true)
    return "unconfirmed"
end

local function is_any_over_part(meter)
    for name in pairs(meter.holders or {}) do
        local node = Nodes.all()[name]
        if Slots.held_by(meter, name) > part_of(meter.limit, node and node.parts or 0) then
            return true
        end
    end
    return false
end

-- Comes after any change. Publishes the allotments, or drops them, if that is due.
function Allotments.update(meter)
    local allotted = meter.allotted
    local can_restore = not meter.holders and now >= (meter.restored_at or 0) + RESTORE_GAP
    if allotted and allotted.is_lowered and can_restore then
        meter.restored_at = now
        allot(meter, function(node)
            return part_of(meter.limit, node.parts)
        end)
        return
    elseif allotted and now < allotted.at + REPEAT_AFTER or not allotted and is_within_part(meter, 0) then
        return
    elseif allotted and is_within_part(meter, 0) and not is_any_over_part(meter) then
        meter.allotted = now < allotted.lasts and allotted or nil
        return
    end
    local spare = meter.limit.capacity - Usage.total(meter.log.usage)
    for _, node in ipairs(sharers()) do
        spare = spare - unused(meter, node, announced(meter, node))
    end
    allot(meter, function(node)
        local held = math.min(Slots.held_by(meter, node.name), part_of(meter.limit, node.parts))
        -- They do not all fit if a node has just joined, or if the limit has been lowered.
        return (spare >= 0 or node.is_silent) and math.max(announced(meter, node), held) or held
    end)
end

return Allotments
