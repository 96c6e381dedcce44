-- The steps of `CallStore`, as `Step` in wire.rs names them. ARGV[2] is a sealed request or reply.
--
-- The reply is: how many calls another secret has locked, the result, any sealed contents, and
-- the nodes that have new notices.

local key, set, digits, request = Calls.key, Calls.set, Calls.digits, Calls.request
local me, now, batch, first = request.node, request.now, request.batch, Calls.first
local Steps, contents = {}, {}

-- `change` has `to`, `reason` and `detail`, and may have the other members of a `StateChange`.
local function apply(call, change, reply)
    if change.to == "waiting" and call.outdated then
        change = { to = "superseded", reason = "newer_call", status = change.status }
    end
    local had_waited = call.state == "waiting"
    local free = (change.max_total_size or 0) - Calls.bytes(call.provider)
    Calls.update(call, function()
        call.state, call.reason, call.detail = change.to, change.reason, change.detail or ""
        call.status, call.sender, call.ticket = change.status, nil, nil
        if change.to == "waiting" then
            call.eligible, call.setbacks = change.eligible or call.eligible, call.setbacks + 1
            call.review = Calls.is_held(call)
            return
        end
        if reply and #reply <= free + call.size then
            Calls.set_content(call.reference, reply)
            call.size = #reply
        else
            Calls.discard_content(call.reference)
            call.size = 0
            call.reason = reply and change.to == "done" and "reply_too_large" or call.reason
        end
        if call.supersede_key then
            redis.call("HDEL", key("keys"), call.supersede_key)
        end
        if not call.end_number then
            -- It follows the clock, so that a caller's cursor stays good even if Redis loses its data.
            call.end_number = math.max((tonumber(redis.call("HGET", KEYS[1], "ends")) or 0) + 1, now)
            redis.call("HSET", KEYS[1], "ends", digits(call.end_number))
        end
        call.ended, call.supersede_key = now, nil
        call.review = change.to == "failed" or change.to == "unknown"
    end)
    if had_waited or call.state == "waiting" then
        Nodes.notify(Nodes.name(call))
    end
end

local function move(call, to, reason)
    apply(call, { to = to, reason = reason, status = call.status })
end

function Steps.submit(step)
    local call = step.call
    local known = Calls.with_key(call.idempotency_key)
    if known then
        return { known = known }
    end
    local older = Calls.with_key(call.supersede_key)
    local replaced = older and older.state == "waiting" and older or nil
    local open = Calls.count(call.provider, "waiting") + Calls.count(call.provider, "running")
    if open >= step.max_calls + (replaced and 1 or 0) then
        return "too_many"
    end
    local bytes = Calls.bytes(call.provider) + call.size + request.overhead
    if bytes > step.max_size + (replaced and replaced.size or 0) then
        return "too_large"
    end
    -- The large write comes first: when Redis is out of memory, it refuses only a script's first write.
    Calls.set_content(call.reference, ARGV[2])
    if replaced then
        move(replaced, "superseded", "newer_call")
    elseif older then
        Calls.update(older, function()
            older.outdated, older.supersede_key = true, nil
        end)
    end
    for _, name in pairs({ call.idempotency_key, call.supersede_key }) do
        redis.call("HSET", key("keys"), name, call.reference)
    end
    redis.call("HSET", KEYS[1], "secret", request.secret)
    call.serial = redis.call("HINCRBY", KEYS[1], "serial", 1)
    Calls.save(call)
    Rejections.hold_if_rejected(call)
    Nodes.notify(Nodes.name(call))
    return { stored = { call, replaced and { provider = replaced.provider, key = replaced.backlog } } }
end

function Steps.find(step)
    return Calls.load(step.reference)
end

function Steps.content(step)
    contents[1] = Calls.content(step.reference) or ""
end

function Steps.window(step)
    local name, window, held, bytes = Nodes.name(step), {}, {}, 0
    if Nodes.owner(name) ~= me then
        return window
    end
    for _, serial in ipairs(step.held) do
        held[serial] = true
    end
    for _, call in ipairs(first(set("backlog", step.backlog), step.calls)) do
        if held[call.serial] then
            window[#window + 1] = { held = call.serial }
        else
            window[#window + 1] = { new = { call } }
        end
        bytes = bytes + call.size
        if bytes > step.bytes then
            break
        end
    end
    if #window == 0 then
        Nodes.release(name)
    end
    return window
end

function Steps.mark_running(step)
    local call = Calls.load(step.reference)
    local waits = call and call.state == "waiting" and call.attempts == step.attempts
    waits = waits and call.setbacks == step.requeues
    local fence = tonumber(redis.call("HGET", key("fences"), me)) or 0
    if not (waits and call.deadline > now and step.ticket > fence) or Rejections.hold_if_rejected(call) then
        return false
    end
    Nodes.renew()
    Calls.update(call, function()
        call.state, call.reason, call.detail, call.attempts = "running", "sent", "", call.attempts + 1
        call.repeatable, call.sender, call.ticket = step.repeatable, me, step.ticket
    end)
    return true
end

function Steps.change(change)
    local call = Calls.load(change.reference)
    if not call or (change.attempts and change.attempts ~= call.attempts) then
        return nil
    end
    local was_given_up = call.reason == "interrupted" and (call.state == "unknown" or call.state == "waiting")
    if call.state ~= change.from and not (was_given_up and change.to == "done") then
        return nil
    end
    if change.uncount_attempt_at and change.uncount_attempt_at ~= call.setbacks then
        return nil
    end
    local is_counted = call.credential and change.is_rejected ~= nil and call.state == "running"
    local is_held = is_counted and Rejections.note_reply(call.credential, change.is_rejected)
    if change.uncount_attempt_at or is_held then
        call.attempts = call.attempts - 1
    end
    local held = { to = "waiting", reason = Calls.HELD, status = change.status }
    apply(call, is_held and held or change, ARGV[2])
    return call
end

function Steps.rewrite(step)
    local call = Calls.load(step.reference)
    if not call or call.state ~= "waiting" then
        return false
    end
    Calls.set_content(call.reference, ARGV[2])
    Calls.update(call, function()
        call.owner, call.credential, call.size = step.owner, step.credential, #ARGV[2]
        call.reason, call.detail, call.review, call.setbacks = "queued", "", false, call.setbacks + 1
    end)
    Nodes.notify(Nodes.name(call))
    return true
end

function Steps.ended(step)
    return first(set("ended", step.owner), step.limit, step.after)
end

function Steps.waiting_with(step)
    return Calls.waiting_with(step.credential, step.after, step.limit)
end

function Steps.backlog_size(step)
    return Sets.count(set("backlog", step.backlog))
end

function Steps.make_eligible(step)
    local later = first(set("put-back", step.provider), batch, now)
    for _, call in ipairs(later) do
        Calls.update(call, function()
            call.eligible = now
        end)
        Nodes.notify(Nodes.name(call))
    end
    return #later
end

function Steps.dismiss(step)
    local calls = step.only and Calls.load_all({ step.only }) or first(set("review", step.provider), batch)
    local count = 0
    for _, call in ipairs(calls) do
        count = count + (call.review and 1 or 0)
        Calls.update(call, function()
            call.review = false
        end)
    end
    return count
end

-- Undoes each `mark_running` whose answer was lost, and whose call was therefore not sent.
-- The fence makes the store refuse one that is still on its way.
local function undo_unsent(unsent)
    for _, entry in ipairs(unsent) do
        local fence = tonumber(redis.call("HGET", key("fences"), me)) or 0
        redis.call("HSET", key("fences"), me, digits(math.max(fence, entry.ticket)))
        local call = Calls.load(entry.reference)
        if call and call.sender == me and call.ticket == entry.ticket then
            call.attempts = call.attempts - 1
            move(call, "waiting", "queued")
        end
    end
end

local function take_over_from(node)
    local running = first(set("running", node), batch)
    local taken = Nodes.take_backlogs(node, batch)
    for _, call in ipairs(running) do
        move(call, call.repeatable and "waiting" or "unknown", "interrupted")
    end
    if #running < batch and taken < batch then
        Nodes.forget(node)
    end
end

function Steps.maintain(step)
    if redis.call("HEXISTS", KEYS[1], "open") == 1 or Sets.count(set("owned", me)) > 0 then
        Nodes.renew()
    end
    undo_unsent(step.unsent)
    if step.may_have_missed_notices then
        for _, name in ipairs(Sets.lowest(set("owned", me), -1)) do
            Sets.add(set("mail", me), name)
        end
    end
    -- A node that stopped cleanly set its lease to zero, so it counts as dead in either case.
    local lapsed = digits(step.may_expire_leases and now or 0)
    local dead = redis.call("ZRANGEBYSCORE", key("nodes"), "-inf", lapsed, "LIMIT", 0, 1)[1]
    if dead then
        take_over_from(dead)
    end
    local next_rejection = Rejections.maintain()
    local due_calls = redis.call("ZRANGEBYSCORE", key("due"), "-inf", digits(now), "LIMIT", 0, batch)
    for _, reference in ipairs(due_calls) do
        local call = Calls.load(reference)
        if not call then
            -- Evicted. If it stayed due, every node would run maintenance without a pause.
            redis.call("ZREM", key("due"), reference)
        elseif call.state == "waiting" then
            move(call, "expired", "deadline")
        else
            Calls.forget(call)
        end
    end
    local notices = Sets.pop(set("mail", me), batch)
    local due = tonumber(redis.call("ZRANGE", key("due"), 0, 0, "WITHSCORES")[2])
    due = due and math.min(due, next_rejection or due) or next_rejection
    for _, reference in ipairs(step.discard) do
        Calls.delete_discarded(reference)
    end
    local discarded = redis.call("SRANDMEMBER", key("discarded"), batch)
    local has_more = dead or #notices == batch or #discarded > 0
    return { notices = notices, discarded = discarded, next = has_more and now or due }
end

function Steps.leave(step)
    undo_unsent(step.unsent)
    redis.call("ZADD", key("nodes"), "XX", 0, me)
end

function Steps.totals(step)
    local totals, most = {}, step.backlogs
    for _, provider in ipairs(redis.call("HKEYS", key("bytes"))) do
        local oldest = first(set("state", provider, "waiting"), 1)[1]
        local provider_totals = {
            provider = provider,
            by_state = {},
            review = Sets.count(set("review", provider)),
            held = Sets.count(set("held", provider)),
            bytes = Calls.bytes(provider),
            oldest = oldest and oldest.submitted,
            backlogs = {},
        }
        for position, state in ipairs(Calls.STATES) do
            provider_totals.by_state[position] = Calls.count(provider, state)
        end
        for _, backlog in ipairs(Sets.highest(set("backlogs", provider), most)) do
            local call = first(set("backlog", backlog), 1)[1]
            if call then
                table.insert(provider_totals.backlogs, { Steps.backlog_size(call), call })
            end
        end
        totals[#totals + 1] = provider_totals
    end
    return totals
end

function Steps.list(step)
    local name = step.state and set("state", step.provider, step.state) or set("review", step.provider)
    return first(name, step.limit, step.after)
end

local name, step = next(request.step)
local needs_secret =
    { submit = true, window = true, mark_running = true, change = true, rewrite = true, maintain = true }
local secret, open = unpack(redis.call("HMGET", KEYS[1], "secret", "open"))
if needs_secret[name] and open and secret ~= request.secret then
    return { open, "" }
end
local result = (Steps[name] or Upgrade[name])(step)
contents[#contents + 1] = table.concat(Nodes.notified, " ")
return { "0", cmsgpack.pack(result), unpack(contents) }
