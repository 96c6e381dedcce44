-- Leaves unspent what other nodes would spend if they were cut off from Redis. For concurrency, see
-- allotments.lua. `state/share.rs` is the other side: what a node then does spend.
--
-- Of a short window, a node has a fixed part. It waits until it must count as silent here, so nothing
-- is kept for a node that is not silent.
--
-- Of a long window, a node at once spends its part of what it last heard to be left. So every take
-- must leave each other node that much, by the last notice that the node has confirmed. A meter's
-- `told` lists the stamp of each notice that some node may have missed, and what was spent before it.
--
-- That lets a node spend only its own part between confirmations. If it needs more, its notice has
-- the others count a `forecast` as spent too.

local Shares = {}

local ONE = 1e6
local LEAST_FORECAST_SPAN = 1e6
-- `LONG_WINDOW_DIVISOR` in state/share.rs.
local LONG_WINDOW_DIVISOR = 10
local now, min, max = Batch.now, math.min, math.max

-- Into how many parts `node` divides `limit`.
local function parts_of(node, limit)
    local is_long = node.counts_for > 0 and limit.window > LONG_WINDOW_DIVISOR * node.held_for
    return node.parts * (is_long and LONG_WINDOW_DIVISOR or 1)
end

-- Until when something is kept for a silent node. If it stops sharing in time, what it may have
-- spent stays counted for as long as it can bind.
local function kept_until(node, limit, claim)
    if node.counts_for == 0 or now < node.held_until then
        return node.held_until
    elseif limit.kind ~= "quota" then
        return node.held_until + limit.window
    end
    return node.held_until >= (claim and claim.period_start or 0) and Batch.NEVER or 0
end

local function spent_since(meter, heard)
    local spent, told = meter.untold, meter.told
    for index = told and #told - 1 or 0, 1, -2 do
        if told[index] <= heard then
            break
        end
        spent = spent + told[index + 1]
    end
    return spent
end

-- `left` is what the node takes to be left of the whole limit.
local function share_of(limit, left, parts)
    local share, most = max(left, 0) / parts, limit.capacity / parts
    if limit.whole and (limit.kind ~= "bucket" or most < ONE) then
        most = most - math.fmod(most, ONE)
        -- In a sliding window, the fraction grows into a whole request as earlier ones end.
        share = limit.kind == "quota" and share - math.fmod(share, ONE) or share
    end
    return math.ceil(min(share, most))
end

local function room_of(meter)
    return min(meter.limit.capacity - Usage.total(Meter.usage(meter)), Meter.ceiling(meter) or math.huge)
end

-- What a node that is not silent, and has heard up to `heard`, takes to be left.
local function left_for_live(meter, room, heard)
    local left, forecast = min(meter.limit.capacity, room + spent_since(meter, heard)), meter.forecast
    if forecast and forecast.at <= heard and now < forecast.lasts then
        left = min(left, room - forecast.amount + meter.untold)
    end
    return left - meter.limit.slack
end

local function for_live(meter, room)
    local amount = 0
    for _, node in pairs(Nodes.all()) do
        if node.parts > 0 and not node.is_silent and node.name ~= Batch.node then
            local left = left_for_live(meter, room, node.heard)
            amount = amount + share_of(meter.limit, left, parts_of(node, meter.limit))
        end
    end
    return amount
end

-- No less than `for_live`, and without reading each node. Only while none is silent.
local function at_most_for_live(meter, room)
    local own = Nodes.own and Nodes.own.parts > 0 and 1 / Nodes.own.parts or 0
    return (Nodes.shared - own) * max(left_for_live(meter, room, Nodes.heard), 0) + Nodes.count
end

-- This node is among them while it writes back what it spent.
local function silent_nodes(limit, claim)
    local list = {}
    for _, node in pairs(Nodes.all()) do
        local is_kept = node.is_silent and node.parts > 0 and now < kept_until(node, limit, claim)
        list[#list + 1] = is_kept and node or nil
    end
    return list
end

-- The fraction of a bucket's refill, or of a spread rate's pace, that the silent nodes leave.
function Shares.pace(limit)
    if not limit.pace then
        limit.pace = 1
        for _, node in ipairs(limit.enforce and silent_nodes(limit) or {}) do
            limit.pace = max(limit.pace - 1 / parts_of(node, limit), 1e-3)
        end
    end
    return limit.pace
end

-- What must stay unspent for the silent nodes, and when the first of them stops counting.
function Shares.for_silent(meter, claim)
    local limit, amount, ends = meter.limit, 0, Batch.NEVER
    if limit.kind == "concurrency" then
        return Allotments.for_silent(meter)
    end
    for _, node in ipairs(silent_nodes(limit, claim)) do
        if node.name ~= Batch.node then
            local left = limit.slack and min(limit.capacity, room_of(meter) + spent_since(meter, node.heard))
            amount = amount + share_of(limit, left or limit.capacity, parts_of(node, limit))
            ends = min(ends, kept_until(node, limit, claim))
        end
    end
    return amount, ends
end

-- For a claim that fits a long window. Nil if it may go, and otherwise "unconfirmed".
function Shares.check(meter, claim)
    local room, silent = room_of(meter), meter.for_silent or 0
    local free = room - silent - claim.cost
    -- A call that goes although it does not fit is a probe of the provider's count.
    if free < 0 or now < Nodes.all_live_until and free >= at_most_for_live(meter, room) then
        return nil
    elseif free >= for_live(meter, room) then
        return nil
    end
    local forecast, needed = meter.forecast, silent + claim.cost
    local is_on_its_way = forecast and now < forecast.lasts and forecast.amount - meter.untold >= needed
    if not is_on_its_way or forecast.at <= Nodes.heard and now < Nodes.all_live_until then
        local at, span = Nodes.stamp(), max(LEAST_FORECAST_SPAN, Batch.timeout)
        local amount = meter.untold + needed + math.floor(free / 2)
        meter.forecast, meter.has_news = { at = at, lasts = at + span, amount = min(amount, 1e18) }, true
    end
    Nodes.ask_to_confirm(true)
    return "unconfirmed"
end

-- Keeps the notices that some node has last confirmed, the next that the live ones will, and the newest.
local function thin_out(told)
    local marks, kept, carried = { Nodes.heard }, {}, 0
    for _, node in pairs(now >= Nodes.all_live_until and Nodes.all() or {}) do
        marks[#marks + 1] = node.is_silent and node.heard or nil
    end
    local oldest = min(unpack(marks))
    for index = 1, #told, 2 do
        local at, next_at, previous_at = told[index], told[index + 2], told[index - 2] or 0
        local is_needed = not next_at or previous_at <= Nodes.heard and Nodes.heard < at
        for _, heard in ipairs(marks) do
            is_needed = is_needed or at <= heard and heard < next_at
        end
        carried = at > oldest and carried + told[index + 1] or 0
        if is_needed and at > oldest then
            kept[#kept + 1], kept[#kept + 2], carried = at, carried, 0
        end
    end
    return kept
end

-- Records a notice with the stamp `at`. Returns what nodes must count as spent besides what it says,
-- and the stamp that all must have heard before they may stop that.
function Shares.on_notice(meter, at)
    local limit, forecast, told = meter.limit, meter.forecast, meter.told or {}
    told[#told + 1], told[#told + 2] = at, min(meter.untold, 1e18)
    if forecast then
        forecast.amount = forecast.amount - meter.untold
        forecast = now < forecast.lasts and forecast or nil
    end
    meter.told, meter.forecast, meter.untold = thin_out(told), forecast, 0
    if Nodes.count <= (Nodes.own and 1 or 0) or not limit.enforce then
        return 0, 0
    end

    -- The others may miss this notice, so this node can count only on what they would leave.
    local room = room_of(meter)
    local is_calm = now < Nodes.all_live_until
    local for_others = is_calm and at_most_for_live(meter, room) - Nodes.count
        or for_live(meter, room) + Shares.for_silent(meter)
    local spare = room - limit.slack - for_others
    local parts = Nodes.own and parts_of(Nodes.own, limit) or Batch.parts
    local extra = (spare < 0 or parts > 0) and math.ceil(room - limit.slack - max(spare, 0) * parts) or 0
    extra = min(max(extra, forecast and forecast.amount or 0, 0), 1e18)
    if extra > 0 then
        Nodes.ask_to_confirm(false)
    end
    return extra, max(at, forecast and forecast.lasts or 0)
end

return Shares
