-- Corrects a call's charge once more is known of it. Mirrors budget/correction.rs.
--
-- `claim` is the one that the call was admitted with. After a reload its limit is not the meter's,
-- and only the meter's decides when spend ends.

local Correction = {}

local now = Batch.now

local function move_charge(meter, claim, from, to)
    local refilling = meter.limit.kind == "bucket" and from["end"] <= now
    local after = Meter.parts(claim, to)
    for index, part in ipairs(Meter.parts(claim, from)) do
        local reserve_id, was, is = part[1], part[2], after[index][2]
        if refilling then
            Usage.add(meter.deficit.lanes, reserve_id, is - was)
        elseif was ~= is or from["end"] ~= to["end"] then
            if from["end"] > now then
                Log.remove(meter.log, from["end"], reserve_id, was, Meter.grain(meter.limit))
            end
            Meter.record(meter, to["end"], reserve_id, is)
        end
    end
end

-- Whether `charge` is certainly among the amounts that end at `carried.ends`.
local function includes(carried, charge)
    return carried.since <= charge.at and charge.at < carried.at
        and charge["end"] >= carried.at and now < carried.ends
end

-- For a charge that was made under another shape. `new_end` is set if the call has only now been sent.
local function move_carried_charge(meter, claim, from, to, new_end)
    local old_end = meter.carried and includes(meter.carried, from) and meter.carried.ends
    local after = Meter.parts(claim, to)
    for index, part in ipairs(Meter.parts(claim, from)) do
        local reserve_id, was, is = part[1], part[2], after[index][2]
        if old_end then
            Log.remove(meter.log, old_end, reserve_id, new_end and was or was - is, Meter.grain(meter.limit))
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

-- `args` is `Operation::Revise` in wire.rs. The meter must have been advanced.
function Correction.apply(meter, args)
    local claim, correction, limit = args.claim, args.correction, meter.limit
    local from, to, debt = correction.from, correction.to, correction.debt
    local reshaped = claim.limit.shape ~= limit.shape or meter.carried and from.at < meter.carried.at
    if claim.limit.kind == "concurrency" then
        -- Under any other kind the call stays counted, since giving back a slot is no refund.
        if limit.kind == "concurrency" then
            Meter.release(meter, claim, from, args.lease)
        end
        if not reshaped then
            Meter.lease(meter, claim, to, args.lease)
        end
    elseif not reshaped then
        move_charge(meter, claim, from, to)
    elseif limit.kind ~= "concurrency" then
        local new_end = correction.counted_by and Meter.own_end_of(meter, args.current, correction.counted_by)
        move_carried_charge(meter, claim, from, to, new_end)
    end
    if debt and limit.kind ~= "concurrency" then
        local has_reserve = Usage.reserve_of(limit, claim.reserve_id) > 0
        local debtor = { limit = limit, reserve_id = has_reserve and claim.reserve_id or Usage.SHARED }
        local ends = reshaped and Meter.own_end_of(meter, args.current, now) or debt[2]
        Meter.charge(meter, debtor, debt[1], ends)
    end
    if correction.observation and limit.observed then
        meter.watch = meter.watch or { flying = Log.new(meter.key .. " flying") }
    end
    if meter.watch then
        follow_provider(meter, claim, correction)
    end
end

return Correction
