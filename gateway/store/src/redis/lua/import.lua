-- Stores one meter or pause of format 1, unless its scope has one already. `Import` in upgrade.rs is
-- ARGV[2], and ARGV[3] is the value as format 1 stored it.

local args, old = cmsgpack.unpack(ARGV[2]), cmsgpack.unpack(ARGV[3])

local function fill(log, entries, grain)
    for _, entry in ipairs(entries) do
        Log.add(log, entry[1], entry[2], entry[3], grain)
    end
    return log
end

local function import_meter(limit)
    local meter = Partition.open(limit, args.scope)
    fill(meter.log, args.log, limit.grain)
    meter.next_turn, meter.carried, meter.untold = old.next_turn, old.carried, math.huge
    meter.deficit = limit.kind == "bucket" and old.deficit or nil
    meter.watch = old.watch
    if meter.watch then
        local flying = Log.new(limit.table, Meter.flying_name(args.scope))
        meter.watch.flying = fill(flying, args.flying, ProviderCount.IN_FLIGHT_GRAIN)
    end
end

local limit = args.limit and Limits.read(args.limit)
if not limit and not Pause.read(args.scope) then
    Pause.save(args.scope, old)
-- The calls that held concurrency slots have ended with their nodes.
elseif limit and limit.kind ~= "concurrency" and not Partition.find(limit.table, args.scope) then
    import_meter(limit)
end
Partition.save()
