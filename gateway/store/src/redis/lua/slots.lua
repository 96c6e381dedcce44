-- The concurrency slots that each node holds. A meter's `holders` has them by node and by reserve,
-- and its log has only their sums.
--
-- A holding belongs to one of its node's connections, which its `epoch` numbers. When a node
-- reconnects, it declares anew what it holds, so no lost reply or lost release leaks a slot. A holding
-- lasts for as long as its node's share does, since a node that is cut off still has its calls in flight.

local Slots = {}

local now = Batch.now

local function drop(meter, name)
    for reserve_id, amount in pairs(meter.holders[name].usage) do
        Usage.add(meter.log.usage, reserve_id, -amount)
    end
    meter.holders[name] = nil
end

-- Nil if this node holds nothing on its present connection.
function Slots.own(meter)
    local holder = meter.holders and meter.holders[Batch.node]
    if holder and holder.epoch > Batch.epoch then
        Batch.refuse_as_late()
    end
    return holder and holder.epoch == Batch.epoch and holder or nil
end

function Slots.held_by(meter, name)
    local holder = meter.holders and meter.holders[name]
    return holder and Usage.total(holder.usage) or 0
end

-- A negative amount is given back.
function Slots.add(meter, reserve_id, amount)
    local holder = Slots.own(meter)
    if amount == 0 or (amount < 0 and not holder) then
        return
    elseif not holder then
        meter.holders = meter.holders or {}
        if meter.holders[Batch.node] then
            drop(meter, Batch.node)
        end
        holder = { epoch = Batch.epoch, usage = {} }
        meter.holders[Batch.node] = holder
    end
    amount = math.max(amount, -(holder.usage[reserve_id] or 0))
    Usage.add(holder.usage, reserve_id, amount)
    Usage.add(meter.log.usage, reserve_id, amount)
    if not next(holder.usage) then
        meter.holders[Batch.node] = nil
        meter.holders = next(meter.holders) and meter.holders or nil
    end
end

-- Records all that this node holds, unless the meter already follows that.
function Slots.declare(meter, held)
    if not Slots.own(meter) then
        for _, part in ipairs(held) do
            Slots.add(meter, part[1], part[2])
        end
        meter.holders[Batch.node].is_declared = true
    end
end

-- Frees the slots of nodes that are gone, and of earlier connections.
function Slots.free_lapsed(meter)
    if not meter.holders or (meter.version == Nodes.version and now < Nodes.all_live_until) then
        return
    end
    meter.version = Nodes.version
    for name, holder in pairs(meter.holders) do
        local node = Nodes.all()[name]
        local is_current = node and now < node.held_until and holder.epoch >= node.epoch
        local is_joining = name == Batch.node and holder.epoch == Batch.epoch
        -- A node declares its slots before it joins, so Redis may not know of it yet.
        if not (is_current or is_joining or now < (meter.declared_until or 0) and holder.is_declared) then
            drop(meter, name)
        end
    end
    meter.version = now >= (meter.declared_until or 0) and meter.version or nil
    meter.holders = next(meter.holders) and meter.holders or nil
end

-- How long until a holder's slots may lapse.
function Slots.time_to_lapse(meter)
    local soonest = Batch.NEVER
    for name in pairs(meter.holders or {}) do
        local node = Nodes.all()[name]
        soonest = math.min(soonest, node and node.held_until or meter.declared_until or now)
    end
    return soonest < Batch.NEVER and Batch.time_to(soonest) or nil
end

return Slots
