-- Whether a scope is paused, and how it comes back. Mirrors budget/pause.rs, and is stored in the
-- form of `PauseState` there.

local Pause = {}

local SILENCE = 2e6
local NEXT_ROUND = 1e6
local FORGET_AFTER = 600e6
local MAX_JITTER = 1e6
local now = Batch.now

local function block_until(reason, ends)
    return { reason = reason, wait = { known = true, span = Batch.time_to(ends) } }
end

local function is_power_of_two(number)
    return math.frexp(number) == 0.5
end

local function pause_block(pause)
    local exhausted = pause.exhausted and "exhausted"
    if pause.held then
        return block_until(exhausted or "held", Batch.NEVER)
    elseif now < pause["until"] then
        return block_until(exhausted or "throttled", pause["until"])
    elseif pause.probe then
        local in_flight = (pause.more_probes or 0) + 1
        local next_round = pause.probe + (in_flight == 1 and SILENCE or NEXT_ROUND)
        if now < next_round and is_power_of_two(in_flight + 1) then
            return { reason = exhausted or "probing", wait = { known = false, span = next_round - now } }
        end
    end
end

local function is_full(ramp)
    return ramp.sent > ramp.answered * 2
end

local function ramp_block(ramp, gap)
    if now >= ramp["until"] then
        return nil
    elseif gap then
        return now < ramp.next_turn and block_until("ramping", ramp.next_turn) or nil
    end
    local silent_at = math.min(ramp.next_turn + SILENCE, ramp["until"])
    if is_full(ramp) and now < silent_at then
        return { reason = "ramping", wait = { known = false, span = silent_at - now } }
    end
end

function Pause.block(state, gap)
    local block
    if state.pause then
        block = pause_block(state.pause)
    elseif state.ramp then
        block = ramp_block(state.ramp, gap)
    end
    if state.operator and now < state.operator["until"] then
        local operator = block_until("operator", state.operator["until"])
        if not block or (block.reason ~= "exhausted" and Meter.is_longer(operator.wait, block.wait)) then
            return operator
        end
    end
    return block
end

-- Admits a call that `Pause.block` did not block. Returns its part in the recovery, if it has one.
function Pause.admit(state, gap)
    if state.pause then
        state.pause.more_probes = state.pause.probe and (state.pause.more_probes or 0) + 1
        state.pause.probe = now
        return { probe = now }
    end
    local ramp = state.ramp
    if not ramp or now >= ramp["until"] then
        return nil
    end
    if not gap and is_full(ramp) then
        ramp.answered = ramp.sent
    end
    ramp.sent = ramp.sent + 1
    if gap then
        local last = math.max(math.max(ramp.next_turn, now - Meter.TIMER_SLACK) - ramp.since, 0)
        local turn = math.sqrt(last * last + 2 * (ramp["until"] - ramp.since) * gap)
        ramp.next_turn = math.min(ramp.since + math.floor(turn), ramp["until"])
    else
        ramp.next_turn = math.max(ramp.next_turn, now)
    end
    return { ramp = ramp.since }
end

local function is_probe(state, recovery)
    local pause = state.pause
    return pause and pause.probe and recovery and recovery.probe and recovery.probe >= pause["until"]
end

local function is_in_ramp(state, recovery)
    return state.ramp and state.ramp.since == recovery.ramp
end

-- One function for each variant of `PauseUpdate`, which gets that variant's fields.
local updates = {}

function updates.throttle(state, fields)
    local throttle, recovery = fields[1], fields[2]
    state.ramp = nil
    state.pause = state.pause
        or { since = now, ["until"] = now, exhausted = false, held = false, doublings = 0, replies = 0 }
    local pause = state.pause
    if is_probe(state, recovery) then
        pause.doublings, pause.exhausted = pause.doublings + 1, false
    end
    pause.probe, pause.more_probes = nil, nil
    local backoff = math.min(throttle.backoff[1] * 2 ^ math.min(pause.doublings, 30), throttle.backoff[2])
    local wait = math.max(throttle.wait, backoff)
    local jitter = math.floor(math.min(wait / 10, MAX_JITTER) * throttle.jitter)
    pause["until"] = math.max(pause["until"], Batch.after(wait + jitter))
    pause.exhausted = pause.exhausted or throttle.exhausted
    pause.held = pause.held or throttle.hold
    pause.replies = pause.replies + 1
end

function updates.retract(state)
    if state.pause and state.pause.replies == 1 then
        state.pause = nil
    end
end

function updates.answered(state, update)
    if state.pause and update.recovery.probe and update.recovery.probe >= state.pause["until"] then
        local ends = Batch.after(update.ramp)
        state.pause = nil
        state.ramp = { since = now, ["until"] = ends, next_turn = now, sent = 0, answered = 0 }
    elseif is_in_ramp(state, update.recovery) then
        state.ramp.answered = math.min(state.ramp.answered + 1, state.ramp.sent)
    end
end

function updates.lost(state, recovery)
    if is_probe(state, recovery) and (state.pause.more_probes or 0) > 0 then
        state.pause.more_probes = state.pause.more_probes - 1
    elseif is_probe(state, recovery) then
        state.pause.probe = nil
    elseif is_in_ramp(state, recovery) then
        state.ramp.sent = math.max(state.ramp.sent - 1, 0)
    end
end

function updates.pause(state, update)
    local ends = Batch.after(update.span or Batch.NEVER)
    state.operator = { since = now, ["until"] = ends, reason = update.reason }
end

function updates.resume(state, update)
    if update.ends == "both" or update.ends == "operators" then
        state.operator = nil
    end
    local pause = state.pause
    if pause and (update.ends == "both" or update.ends == "providers") then
        pause.held = false
        if update.force then
            pause["until"], pause.exhausted = math.min(pause["until"], now), false
        end
    end
end

-- Adds a node's own copy, which it kept while the store was down. The later end wins.
function Pause.merge(state, copy)
    local held = state.pause and state.pause.held or copy.pause and copy.pause.held
    for _, part in ipairs({ "pause", "operator" }) do
        local theirs = copy[part]
        if theirs and theirs["until"] > (state[part] and state[part]["until"] or 0) then
            state[part] = theirs
        end
    end
    if state.pause then
        state.pause.held, state.ramp = held or false, nil
    end
end

-- A variant without fields comes as its name, and any other as a table from its name to its fields.
function Pause.apply(state, update)
    local name, fields = next(type(update) == "table" and update or { [update] = true })
    updates[name](state, fields)
end

local function idle_at(state)
    local pause, latest = state.pause, 0
    if pause then
        latest = pause.held and Batch.NEVER or math.max(pause["until"], pause.probe or 0) + FORGET_AFTER
    end
    latest = math.max(latest, state.ramp and state.ramp["until"] or 0)
    return math.max(latest, state.operator and state.operator["until"] or 0)
end

function Pause.read(scope)
    local stored = Table.get("pauses", scope)
    local state = stored and cmsgpack.unpack(stored)
    return state and state.idle_at > now and state or nil
end

function Pause.save(scope, state)
    state.idle_at = math.min(math.max(idle_at(state), now), Batch.NEVER)
    Table.set("pauses", scope, cmsgpack.pack(state))
    Table.keep("pauses", scope, state.idle_at)
end

return Pause
