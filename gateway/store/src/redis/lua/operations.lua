-- Runs a node's operations for one partition in order, and returns the result of each.
-- `Operation` in wire.rs describes them.

if Batch.has_joined and not (Nodes.own and Nodes.own.epoch > 0) then
    return redis.error_reply("LOST this node's last report is gone")
end

local function run(name, args)
    if name == "take" then
        return (Take.run(Take.read(args)))
    elseif name == "revise" then
        return Correction.run(args)
    elseif name == "take_in_order" then
        return InOrder.run(args.takes, args.round_trip)
    end
    return Upkeep[name](args)
end

-- MessagePack for `false`.
local NO_RESULT = "\194"
local results = {}
for index = 2, #ARGV do
    local result = run(next(cmsgpack.unpack(ARGV[index])))
    results[index - 1] = result and cmsgpack.pack(result) or NO_RESULT
end
Partition.save()
return results
