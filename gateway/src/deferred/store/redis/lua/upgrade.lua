-- The steps that move calls from format 1. KEYS[2] is what that format's keys start with, and is there
-- until the last of these steps.

local Upgrade = {}

local key = Calls.key

local function old(name)
    return KEYS[2] .. ":" .. name
end

local function move(name)
    if redis.call("EXISTS", old(name)) == 1 then
        redis.call("RENAME", old(name), key(name))
    end
end

function Upgrade.import(step)
    for _, reference in ipairs(step.references) do
        local stored = redis.call("GET", old("call:" .. reference))
        if stored then
            local call = cmsgpack.unpack(stored)
            Calls.save(call)
            move("content:" .. reference)
            redis.call("DEL", old("call:" .. reference))
            if call.state == "waiting" then
                Nodes.notify(Nodes.name(call))
            end
        end
    end
end

function Upgrade.finish_import()
    local secret, serial = unpack(redis.call("HMGET", KEYS[2], "secret", "serial"))
    if not serial then
        return redis.call("DEL", KEYS[2])
    end
    redis.call("HSET", KEYS[1], "secret", secret, "serial", serial)
    move("keys")
    -- The calls that its nodes were sending are taken over like those of any node that has gone.
    redis.call("ZUNIONSTORE", key("nodes"), 2, key("nodes"), old("nodes"))
    redis.call("DEL", KEYS[2])
end

return Upgrade
