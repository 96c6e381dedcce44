-- Holds the calls whose credential the provider keeps rejecting, probes it, and releases them.
-- embedded/rejections.rs does the same, and describes the members of a record.

local Rejections = {}

local key, digits, request = Calls.key, Calls.digits, Calls.request
local now = request.now

local function find(credential)
    local stored = credential and redis.call("HGET", key("rejections"), credential)
    return stored and cmsgpack.unpack(stored) or nil
end

local function save(credential, record)
    local due = (record.swept_to or record.count == 0) and now or record.next_check
    redis.call("HSET", key("rejections"), credential, cmsgpack.pack(record))
    redis.call("ZADD", key("rejections-due"), digits(due), credential)
end

local function is_holding(record)
    return record.count >= request.rejections_to_hold
end

local function set_held(call, is_held)
    if Calls.is_held(call) ~= is_held then
        Calls.update(call, function()
            call.reason, call.detail, call.review = is_held and Calls.HELD or "queued", "", is_held
        end)
        Nodes.notify(Nodes.name(call))
    end
end

-- Counts a reply. Returns whether its call is to be held, in place of ending.
function Rejections.note_reply(credential, is_rejected)
    local record = find(credential)
    if not record and not is_rejected then
        return false
    end
    record = record or { count = 0 }
    local was_holding = is_holding(record)
    record.count = is_rejected and math.min(record.count + 1, request.rejections_to_hold) or 0
    record.kept_until = now + request.remember_rejections
    if is_holding(record) ~= was_holding then
        record.swept_to, record.probe = 0, nil
    end
    if not (was_holding and is_rejected) then
        record.next_check = now + request.probe_every
    end
    save(credential, record)
    return was_holding and is_rejected
end

-- Holds a waiting call if its credential's calls are held. Returns whether it is held.
function Rejections.hold_if_rejected(call)
    local record = find(call.credential)
    if record and is_holding(record) and record.probe ~= call.serial then
        set_held(call, true)
    end
    return Calls.is_held(call)
end

-- Takes the next step for one credential that is due. Returns when the next step is due, if ever.
function Rejections.maintain()
    local all = key("rejections-due")
    local credential = redis.call("ZRANGEBYSCORE", all, "-inf", digits(now), "LIMIT", 0, 1)[1]
    if credential then
        local record = find(credential) or { count = 0 }
        local most = record.swept_to and request.batch or 1
        local calls = Calls.waiting_with(credential, record.swept_to or 0, most)
        if record.swept_to then
            record.swept_to = calls[most] and calls[most].serial
            for _, call in ipairs(calls) do
                set_held(call, is_holding(record))
            end
            save(credential, record)
        elseif record.count > 0 and (calls[1] or now < record.kept_until) then
            local later = Calls.waiting_with(credential, (record.probe or 1) - 1, 2)
            local was_tried = later[1] and later[1].serial == record.probe and Calls.is_held(later[1])
            local probe = later[was_tried and 2 or 1] or calls[1]
            record.probe, record.next_check = probe and probe.serial, now + request.probe_every
            if probe then
                set_held(probe, false)
            end
            save(credential, record)
        else
            redis.call("HDEL", key("rejections"), credential)
            redis.call("ZREM", all, credential)
        end
    end
    return tonumber(redis.call("ZRANGE", all, 0, 0, "WITHSCORES")[2])
end

return Rejections
