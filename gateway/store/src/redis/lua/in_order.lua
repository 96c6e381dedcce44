-- Runs the takes of one queue's waiting calls in order. Each is an ordinary take, but a call may not
-- pass an earlier one that was blocked. Mirrors `BatchBlocks` in budget/queue/batch.rs.

local InOrder = {}

local now = Batch.now

local function limit_key(claim)
    return claim.limit.name .. ":" .. claim.scope
end

-- Nil if the call must be skipped. Otherwise the claims on which it may spend only its reserve.
local function reserve_only(take, blocks)
    for _, scope in ipairs(take.pause_scopes) do
        if blocks.pauses[scope] then
            return nil
        end
    end
    local claims = {}
    for _, claim in ipairs(take.claims) do
        for _, earlier in ipairs(blocks.limits[limit_key(claim)] or {}) do
            if claim.limit.enforce and claim.headroom >= earlier.headroom then
                if claim.reserve_id == Usage.SHARED or claim.reserve_id == earlier.reserve_id then
                    return nil
                end
                claims[claim] = claim.headroom
            end
        end
    end
    return claims
end

-- `availability` is as take.lua gives it: the status of each limit, and the pauses that block.
local function add_blocks(blocks, take, availability)
    for index, claim in ipairs(take.claims) do
        if claim.limit.enforce and availability[1][index][3] then
            local key = limit_key(claim)
            blocks.limits[key] = blocks.limits[key] or {}
            table.insert(blocks.limits[key], claim)
        end
    end
    for _, pause in ipairs(availability[2]) do
        blocks.pauses[take.pause_scopes[pause[1] + 1]] = true
    end
end

-- Whether `wait` is only for units of a rate that certainly come back within `ahead`. If the call
-- were left to the next batch, they would go unused until then.
function InOrder.is_due(meter, claim, wait, ahead)
    local limit = claim.limit
    -- A unit whose end is not yet known is taken to end a window from now.
    local is_certain = wait.known and limit.kind == "rate" and 2 * ahead < limit.window
    -- Of what comes back in a long window, a part is other nodes' share.
    is_certain = is_certain and not (limit.slack and Nodes.count > 1) and not meter.watch
    return is_certain and limit.enforce and wait.span <= ahead and (meter.next_turn or 0) <= now
end

-- A spread limit admits one call at a time, which would make one call for each round trip. So if
-- the call's turn under its finest spread limit comes within `ahead`, it is decided as of that turn.
-- Returns the reply, and how long the call must wait for its turn.
local function take_ahead(take, ahead)
    local spread, finest = {}, nil
    for _, claim in ipairs(take.claims) do
        if claim.limit.spread and claim.limit.enforce then
            local meter = Partition.meter_for(claim, take.max_scopes)
            local gap = math.ceil(claim.gap / Meter.pace(claim.limit))
            spread[#spread + 1] = { meter = meter, turn = meter.next_turn or 0, gap = gap }
            finest = finest and finest.gap <= gap and finest or spread[#spread]
        end
    end
    if not finest or finest.turn <= now or finest.turn > now + ahead then
        return Take.run(take, ahead)
    end
    for _, each in ipairs(spread) do
        each.meter.next_turn = each.turn <= finest.turn and now or each.turn
    end
    local reply, delay = Take.run(take, ahead)
    for _, each in ipairs(spread) do
        each.meter.next_turn = reply.granted and finest.turn + each.gap or each.turn
    end
    return reply, reply.granted and math.max(finest.turn - now, delay) or 0
end

function InOrder.run(takes, round_trip)
    local replies, blocks = {}, { limits = {}, pauses = {} }
    Turns.start_sharing()
    for index, given in ipairs(takes) do
        local take = Take.read(given)
        local confined = reserve_only(take, blocks)
        if confined then
            for claim in pairs(confined) do
                claim.headroom = claim.limit.capacity
            end
            local reply, delay = take_ahead(take, math.min(round_trip, take.max_wait))
            for claim, headroom in pairs(confined) do
                claim.headroom = headroom
            end
            replies[#replies + 1] = { index - 1, reply, delay or 0 }
            if reply == "unconfirmed" or reply.other_limit then
                break
            elseif reply.blocked then
                add_blocks(blocks, take, reply.blocked)
            end
        end
    end
    Turns.stop_sharing()
    return replies
end

return InOrder
