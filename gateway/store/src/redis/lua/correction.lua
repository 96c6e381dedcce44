-- Corrects a call's charge once more is known of it. Mirrors budget/correction.rs.
--
-- `claim` is the one that the call was admitted with. After a reload its limit is not the meter's,
-- and only the meter's decides when spend ends.

local Correction = {}

local now = Batch.now

local function move_part(meter, reserve_id, from, to, was, is)
    if meter.deficit and from["end"] <= now then
        Usage.add(meter.deficit.lanes, reserve_id, is - was)
    elseif was ~= is or (was > 0 and from["end"] ~= to["end"]) then
        if from["end"] > now then
            Log.remove(meter.log, from["end"], reserve_id, was, meter.limit.grain)
        end
        Meter.record(meter, to["end"], reserve_id, is)
    end
end

local function parts(claim, charge)
    return { { claim.reserve_id, charge.reserved }, { Usage.SHARED, charge.shared } }
end

-- Whether `charge` is certainly among the amounts that end at `carried.ends`.
local function includes(carried, charge)
    return carried.since <= charge.at and charge.at < carried.at
        and charge["end"] >= carried.at and now < carried.ends
end

-- For a charge that was made under another shape. `new_end` is set if the call has only now been sent.
local function move_carried_charge(meter, claim, from, to, new_end)
    local old_end = meter.carried and includes(meter.carried, from) and meter.carried.ends
    local after = parts(claim, to)
    for index, part in ipairs(parts(claim, from)) do
        local reserve_id, was, is = part[1], part[2], after[index][2]
        if old_end then
            Log.remove(meter.log, old_end, reserve_id, new_end and was or was - is, meter.limit.grain)
        end
        if new_end then
            Meter.record(meter, new_end, reserve_id, is)
            meter.untold = meter.untold + is
        end
    end
end

local function follow_provider(meter, claim, correction)
    local count, limit, from, to = meter.watch, meter.limit, correction.from, correction.to
    local unreported = correction.debt and correction.debt[1] or 0
    if from.in_flight_until and not to.in_flight_until then
        ProviderCount.finish_call(count, claim.cost, from.in_flight_until)
        unreported = unreported + to.reserved + to.shared
        if unreported == 0 then
            ProviderCount.cancel_probe(count, from.at)
        end
    end
    if not correction.observation then
        ProviderCount.deduct(count, unreported)
    elseif ProviderCount.observe(count, correction.observation) and limit.kind == "bucket" then
        local counted = Usage.total(Bucket.usage(meter.deficit, {}))
        local missing = limit.capacity - correction.observation.remaining - counted
        local reserve_id = limit.shared > 0 and Usage.SHARED or claim.reserve_id
        count.others = count.others or {}
        local undone = not next(count.flying.usage) and count.others[reserve_id] or 0
        local change = math.max(missing, -undone)
        Usage.add(meter.deficit.lanes, reserve_id, change)
        Usage.add(count.others, reserve_id, change)
        Usage.limit_to(count.others, Bucket.usage(meter.deficit, {}))
        meter.untold = meter.untold + math.abs(change)
    end
end

local function read_charge(given)
    local at, ends, reserved, shared, until_ = unpack(given, 1, 5)
    return { at = at, ["end"] = ends, reserved = reserved, shared = shared, in_flight_until = until_ }
end

local function apply(meter, claim, current, correction)
    local limit, from, to, debt = meter.limit, correction.from, correction.to, correction.debt
    local reshaped = claim.limit.shape ~= limit.shape or meter.carried and from.at < meter.carried.at
    if claim.limit.kind == "concurrency" then
        local holder = Slots.own(meter)
        -- Under any other kind the call stays counted, since giving back a slot is no refund.
        if holder and (holder.is_declared or not reshaped) then
            Slots.add(meter, claim.reserve_id, to.reserved - from.reserved)
            Slots.add(meter, Usage.SHARED, to.shared - from.shared)
        end
    elseif not reshaped then
        move_part(meter, claim.reserve_id, from, to, from.reserved, to.reserved)
        move_part(meter, Usage.SHARED, from, to, from.shared, to.shared)
    elseif limit.kind ~= "concurrency" then
        local new_end = correction.counted_by and Meter.own_end_of(meter, current, correction.counted_by)
        move_carried_charge(meter, claim, from, to, new_end)
    end
    if debt and limit.kind ~= "concurrency" then
        local has_reserve = Usage.reserve_of(limit, claim.reserve_id) > 0
        local debtor = { limit = limit, reserve_id = has_reserve and claim.reserve_id or Usage.SHARED }
        local ends = reshaped and Meter.own_end_of(meter, current, now) or debt[2]
        Meter.charge(meter, debtor, debt[1], ends)
    end
    if correction.observation and limit.observed then
        Meter.watch(meter)
    end
    if meter.watch then
        follow_provider(meter, claim, correction)
    end
end

-- `Revise` in wire.rs.
function Correction.run(given)
    local claim = { limit = Limits.read(given[1]), reserve_id = given[3], cost = given[4] }
    local correction = {
        from = read_charge(given[5]),
        to = read_charge(given[6]),
        debt = given[8],
        observation = given[9],
        counted_by = given[10],
    }
    local current = Limits.claim(given[11])
    local meter = Meter.advanced(Partition.open((current or claim).limit, given[2]))
    apply(meter, claim, current, correction)
    if meter.wanted_until then
        Turns.wake(meter, correction, given[7])
    end
end

return Correction
