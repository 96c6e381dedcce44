-- Keeps what nodes have learned. A value is its time, a space, and a record that only nodes read.

local Learned = {}

local KEY = Table.key("learned")

local function split(value)
    local at, record = string.match(value or "", "^(%d+) (.*)$")
    return tonumber(at) or 0, record
end

function Learned.save(args)
    local at, record = split(redis.call("HGET", KEY, args.field))
    if args.at > at then
        record = args.record
        redis.call("HSET", KEY, args.field, Batch.digits(args.at) .. " " .. record)
        redis.call("PEXPIRE", KEY, Batch.digits(args.max_age / 1000))
    end
    Batch.publish("learned", { record = record })
end

function Learned.delete(args)
    redis.call("HDEL", KEY, unpack(args.fields))
end

function Learned.page(args)
    local page, items = redis.call("HSCAN", KEY, args.cursor, "COUNT", 100), {}
    for i = 1, #page[2], 2 do
        local at, record = split(page[2][i + 1])
        if at + args.max_age < Batch.now then
            redis.call("HDEL", KEY, page[2][i])
        else
            items[#items + 1] = record
        end
    end
    return { items = items, next = page[1] }
end

return Learned
