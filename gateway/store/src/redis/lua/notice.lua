-- Publishes a summary of a meter, so that every node knows its usage if the store is lost.
--
-- A notice goes out whenever more than the limit's `slack` has been spent since the last. Nodes
-- count that much as spent, so what they know never falls short. Short windows have no slack and
-- no notices. In a stored meter, `told_at` is the time of the last notice, and `told_seen` is the
-- provider's count in it.

local Notice = {}

-- A notice of concurrency slots is repeated this often, since nodes forget one after this long
-- plus a lease.
local REPEAT_FOR_SLOTS = 3e6

local function is_due(meter, seen)
    local limit = meter.limit
    if not limit.slack then
        return false
    elseif meter.untold > limit.slack then
        return true
    elseif limit.kind == "concurrency" then
        return meter.told_at and Batch.now > meter.told_at + REPEAT_FOR_SLOTS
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
    -- A node that has lost the store sends no probe, so there a count ends when one would be due.
    local probe = seen and ProviderCount.probe_wait(meter.watch)
    local notice = {
        limit = meter.limit,
        scope = meter.scope,
        at = math.max(Batch.now, (meter.told_at or 0) + 1),
        previous = meter.told_at,
        used = Usage.list(Meter.usage(meter)),
        spent = math.min(meter.untold, 1e18),
        ends = meter.log.last,
        observed = seen and { seen.remaining, math.min(seen["until"], Batch.after(probe or Batch.NEVER)) },
        holders = Usage.list(meter.holders),
        idle_at = math.min(math.max(idle_at, Batch.now) + REPEAT_FOR_SLOTS, Batch.NEVER),
    }
    meter.untold, meter.told_at, meter.told_seen = 0, notice.at, seen and seen.remaining
    Batch.publish("notice", { notice = notice })
    local member = meter.limit.name .. ":" .. meter.scope
    local kept = Batch.add_to_index(Batch.key("notices"), member, notice.idle_at)
    redis.call("SET", key(member), cmsgpack.pack(notice), "PX", Batch.millis_to(kept))
end

-- One page of the last notices, for a node that was not subscribed when they were published.
function Notice.page(cursor)
    return Batch.page(Batch.key("notices"), cursor, function(member)
        return Batch.read(key(member))
    end)
end

return Notice
