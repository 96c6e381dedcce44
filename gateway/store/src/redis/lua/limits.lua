-- Limits, which come and are stored as JSON: `LimitSpec` in limit_spec.rs. Each text is read once in a run.
--
-- A limit also gets its `text`, the name of its meters' `table`, the `grain` of their logs, and the
-- `shared` part that is nobody's reserve.

local Limits = {}

local CELLS_PER_WINDOW = 1024
local BUCKET_GRAIN = 1000
local known = {}

function Limits.table(name)
    return "meters:" .. name
end

function Limits.read(text)
    local limit = known[text]
    if not limit then
        limit = cjson.decode(text)
        limit.text, limit.table = text, Limits.table(limit.name)
        limit.reserves, limit.shared = limit.reserves or {}, limit.capacity
        for _, reserve in ipairs(limit.reserves) do
            limit.shared = limit.shared - reserve[2]
        end
        if limit.kind == "rate" then
            limit.grain = math.max(math.floor(limit.window / CELLS_PER_WINDOW), 1)
        else
            limit.grain = limit.kind == "bucket" and BUCKET_GRAIN or 1
        end
        known[text] = limit
    end
    return limit
end

-- `Claim` in wire.rs.
function Limits.claim(given)
    return given and {
        limit = Limits.read(given[1]),
        scope = given[2],
        listed = given[3],
        cost = given[4],
        reserve_id = given[5],
        headroom = given[6],
        gap = given[7],
        keep_shape = given[8],
        period_start = given[9],
        boundaries = given[10],
    }
end

return Limits
