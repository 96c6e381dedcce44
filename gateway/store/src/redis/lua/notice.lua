-- Tells every node how a meter stands, so that each knows it if the store is lost.
--
-- A notice goes out whenever more than the limit's `slack` has been spent since the last. Nodes
-- count that much as spent, so what they know never falls short. Short windows have no slack and
-- no notices.

local Notice = {}

-- Nodes forget slots of which they have heard nothing for longer than this and a lease.
local RETELL_SLOTS = 3e6

local function is_due(meter, seen)
    local limit = meter.limit
    if not limit.slack then
        return false
    elseif meter.untold > limit.slack then
        return true
    elseif limit.kind == "concurrency" then
        return meter.told_at and Batch.now > meter.told_at + RETELL_SLOTS
    end
    return seen and math.abs(seen.remaining - (meter.told_seen or math.huge)) > limit.slack
end

local function key(member)
    return Batch.key("notice", member)
end

function Notice.send_if_due(meter, idle_at)
    local seen = Meter.ceiling(meter) and meter.watch.seen
    if not is_due(meter, seen) then
        return
    end
    local notice = {
        limit = meter.limit,
        scope = meter.scope,
        at = math.max(Batch.now, (meter.told_at or 0) + 1),
        previous = meter.told_at,
        used = Usage.list(Meter.usage(meter)),
        spent = math.min(meter.untold, 1e18),
        ends = meter.log.last,
        observed = seen and { seen.remaining, seen["until"] },
        holders = Usage.list(meter.holders),
        idle_at = math.min(math.max(idle_at, Batch.now) + RETELL_SLOTS, Batch.NEVER),
    }
    meter.untold, meter.told_at, meter.told_seen = 0, notice.at, seen and seen.remaining
    Batch.publish("notice", { notice = notice })
    local member = meter.limit.name .. ":" .. meter.scope
    local kept = Batch.enlist(Batch.key("notices"), member, notice.idle_at)
    redis.call("SET", key(member), cmsgpack.pack(notice), "PX", Batch.millis_to(kept))
end

-- One page of the last notices, for a node that has not heard them.
function Notice.page(cursor)
    local members, next_cursor = Batch.page(Batch.key("notices"), cursor)
    local notices = {}
    for _, member in ipairs(members) do
        local stored = redis.call("GET", key(member))
        notices[#notices + 1] = stored and cmsgpack.unpack(stored) or nil
    end
    return { items = notices, next = next_cursor }
end

return Notice
