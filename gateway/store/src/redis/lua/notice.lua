-- Publishes a summary of a meter, so that every node knows its usage if the store is lost.
--
-- A notice goes out whenever more than the limit's `slack` has been spent since the last. Nodes
-- count that much as spent, so what they know never falls short. Short windows have no slack and
-- no notices. In a stored meter, `told_at` is the stamp of the last notice, and `told_seen` is the
-- provider's count in it. A concurrency limit has notices only of its allotments.

local Notice = {}

local TABLE = "notices"

function Notice.is_due(meter)
    local slack, seen = meter.limit.slack, meter.watch and Meter.ceiling(meter) and meter.watch.seen
    -- The limit may have lost its amount since the news came, earlier in this run.
    return meter.has_news and (slack or meter.allotted)
        or slack and meter.untold > slack
        or slack and seen and math.abs(seen.remaining - (meter.told_seen or math.huge)) > slack
end

function Notice.send(meter, idle_at)
    local seen = Meter.ceiling(meter) and meter.watch.seen
    -- A node that has lost the store sends no probe, so there a count ends when one would be due.
    local probe = seen and ProviderCount.probe_wait(meter.watch)
    local notice = {
        limit = meter.limit.text,
        scope = meter.scope,
        at = Nodes.stamp(),
        previous = meter.told_at,
        used = Usage.list(Meter.usage(meter)),
        spent = math.min(meter.untold, 1e18),
        ends = meter.log.last,
        observed = seen and { seen.remaining, math.min(seen["until"], Batch.after(probe or Batch.NEVER)) },
        idle_at = math.max(idle_at, Batch.now),
    }
    if meter.allotted then
        notice.allotted, notice.extra_until = Usage.list(meter.allotted.slots), meter.allotted.lasts
        meter.allotted.at = notice.at
    else
        if meter.has_news then
            meter.forecast.at = notice.at
        end
        notice.extra, notice.extra_until = Shares.on_notice(meter, notice.at)
    end
    meter.told_at, meter.told_seen = notice.at, seen and seen.remaining
    Batch.publish("notice", { notice = notice })
    local field = meter.limit.name .. ":" .. meter.scope
    Table.set(TABLE, field, cmsgpack.pack(notice))
    Table.keep(TABLE, field, notice.idle_at)
end

-- One page of the last notices, for a node that was not subscribed when they were published.
function Notice.page(cursor, limit)
    local start = limit and limit .. ":" or ""
    return Table.page(TABLE, cursor, 200, function(field)
        local stored = field:sub(1, #start) == start and Table.get(TABLE, field)
        return stored and cmsgpack.unpack(stored) or nil
    end)
end

return Notice
