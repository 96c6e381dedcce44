-- Whether a scope is paused, and how it comes back. Mirrors budget/gate.rs, and is stored in the
-- form of `Gate` there.

local Gate = {}

local PROBE_LEASE = 30e6
local MEMORY = 600e6
local MAX_JITTER = 1e6
local now = Batch.now

local function stop_until(why, ends)
    return { why = why, wait = { known = true, span = Batch.time_to(ends) } }
end

local function pause_stop(pause)
    local exhausted = pause.exhausted and "exhausted"
    if pause.held then
        return stop_until(exhausted or "held", Batch.NEVER)
    elseif now < pause["until"] then
        return stop_until(exhausted or "throttled", pause["until"])
    elseif pause.probe and now < pause.probe + PROBE_LEASE then
        local wait = { known = false, span = pause.probe + PROBE_LEASE - now }
        return { why = exhausted or "probing", wait = wait }
    end
end

local function ramp_stop(ramp, gap)
    if now >= ramp["until"] then
        return nil
    elseif gap then
        return now < ramp.next_turn and stop_until("ramping", ramp.next_turn) or nil
    elseif ramp.sent > ramp.answered * 2 then
        return { why = "ramping", wait = { known = false, span = ramp["until"] - now } }
    end
end

function Gate.stop(gate, gap)
    local stop
    if gate.pause then
        stop = pause_stop(gate.pause)
    elseif gate.ramp then
        stop = ramp_stop(gate.ramp, gap)
    end
    if gate.operator and now < gate.operator["until"] then
        local operator = stop_until("operator", gate.operator["until"])
        if not stop or (stop.why ~= "exhausted" and Meter.is_longer(operator.wait, stop.wait)) then
            return operator
        end
    end
    return stop
end

-- Lets a call through a gate that `Gate.stop` found open. Returns its pass, if it needs one.
function Gate.admit(gate, gap)
    if gate.pause then
        gate.pause.probe = now
        return { probe = now }
    end
    local ramp = gate.ramp
    if not ramp or now >= ramp["until"] then
        return nil
    end
    ramp.sent = ramp.sent + 1
    if gap then
        local last = math.max(math.max(ramp.next_turn, now - Meter.TIMER_SLACK) - ramp.since, 0)
        local turn = math.sqrt(last * last + 2 * (ramp["until"] - ramp.since) * gap)
        ramp.next_turn = math.min(ramp.since + math.floor(turn), ramp["until"])
    end
    return { ramp = ramp.since }
end

local function is_probe(gate, pass)
    return gate.pause and pass and pass.probe and gate.pause.probe == pass.probe
end

local function is_in_ramp(gate, pass)
    return gate.ramp and gate.ramp.since == pass.ramp
end

local orders = {}

function orders.throttle(gate, order)
    gate.ramp = nil
    gate.pause = gate.pause
        or { since = now, ["until"] = now, exhausted = false, held = false, doublings = 0, replies = 0 }
    local pause = gate.pause
    if is_probe(gate, order.pass) then
        pause.doublings, pause.exhausted = pause.doublings + 1, false
    end
    pause.probe = nil
    local backoff = math.min(order.first * 2 ^ math.min(pause.doublings, 30), order.max)
    local wait = math.max(order.wait, backoff)
    local jitter = math.floor(math.min(wait / 10, MAX_JITTER) * order.jitter)
    pause["until"] = math.max(pause["until"], Batch.after(wait + jitter))
    pause.exhausted = pause.exhausted or order.exhausted
    pause.held = pause.held or order.hold
    pause.replies = pause.replies + 1
end

function orders.retract(gate)
    if gate.pause and gate.pause.replies == 1 then
        gate.pause = nil
    end
end

function orders.answered(gate, order)
    if gate.pause and order.pass.probe and order.pass.probe >= gate.pause["until"] then
        local ends = Batch.after(order.ramp)
        gate.pause = nil
        gate.ramp = { since = now, ["until"] = ends, next_turn = now, sent = 0, answered = 0 }
    elseif is_in_ramp(gate, order.pass) then
        gate.ramp.answered = gate.ramp.answered + 1
    end
end

function orders.lost(gate, order)
    if is_probe(gate, order.pass) then
        gate.pause.probe = nil
    elseif is_in_ramp(gate, order.pass) then
        gate.ramp.sent = math.max(gate.ramp.sent - 1, 0)
    end
end

function orders.pause(gate, order)
    local ends = Batch.after(order.span or Batch.NEVER)
    gate.operator = { since = now, ["until"] = ends, reason = order.reason }
end

function orders.resume(gate, order)
    gate.operator = nil
    local pause = gate.pause
    if pause then
        pause.held = false
        if order.force then
            pause["until"], pause.exhausted = math.min(pause["until"], now), false
        end
    end
end

-- Takes in a node's own copy from while the store was away. The later end stands.
function orders.merge(gate, order)
    local held = gate.pause and gate.pause.held or order.gate.pause and order.gate.pause.held
    for _, part in ipairs({ "pause", "operator" }) do
        local theirs = order.gate[part]
        if theirs and theirs["until"] > (gate[part] and gate[part]["until"] or 0) then
            gate[part] = theirs
        end
    end
    if gate.pause then
        gate.pause.held, gate.ramp = held or false, nil
    end
end

function Gate.apply(gate, order)
    orders[order.kind](gate, order)
end

local function idle_at(gate)
    local pause, latest = gate.pause, 0
    if pause then
        latest = pause.held and Batch.NEVER or math.max(pause["until"], pause.probe or 0) + MEMORY
    end
    latest = math.max(latest, gate.ramp and gate.ramp["until"] or 0)
    return math.max(latest, gate.operator and gate.operator["until"] or 0)
end

function Gate.read(scope)
    local stored = redis.call("GET", Batch.key("gate", scope))
    local gate = stored and cmsgpack.unpack(stored)
    return gate and gate.idle_at > now and gate or nil
end

function Gate.save(scope, gate)
    gate.idle_at = math.min(math.max(idle_at(gate), now), Batch.NEVER)
    local kept = Batch.enlist(Batch.key("gates"), scope, gate.idle_at)
    redis.call("SET", Batch.key("gate", scope), cmsgpack.pack(gate), "PX", Batch.millis_to(kept))
end

return Gate
