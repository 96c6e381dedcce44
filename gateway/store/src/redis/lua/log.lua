-- Amounts that each count until their own end. Mirrors budget/log.rs.
--
-- The entries are in order of end, and are packed into pages. The last page is the log's `tail`, which
-- is stored with its meter, so a short log costs no command of its own. The earlier pages are fields
-- of the meter's table. `starts` then has the least end that belongs on each page, the tail included.
-- A log also has its sums by reserve, its first end, and a bound on its last.

local Log = {}

local ENTRY, END, SIZE = "<ddd", "<d", 24
local MAX_PAGE = 48 * SIZE
local pack, unpack, sub, floor = struct.pack, struct.unpack, string.sub, math.floor

-- `name` starts the names of its pages. Neither it nor `table` is stored.
function Log.new(table, name)
    return { table = table, name = name, usage = {}, first = Batch.NEVER, last = 0, tail = "" }
end

local function page_count(log)
    return log.starts and #log.starts or 1
end

local function field(log, index)
    return log.name .. " " .. Batch.digits(log.starts[index])
end

local function read(log, index)
    if index == page_count(log) then
        return log.tail
    end
    local start = log.starts[index]
    log.pages = log.pages or {}
    log.pages[start] = log.pages[start] or Table.get(log.table, field(log, index)) or ""
    return log.pages[start]
end

local function write(log, index, page)
    if index == page_count(log) then
        log.tail = page
    elseif page ~= "" then
        log.pages, log.changed = log.pages or {}, log.changed or {}
        log.pages[log.starts[index]], log.changed[log.starts[index]] = page, true
    else
        redis.call("HDEL", Table.key(log.table), field(log, index))
        table.remove(log.starts, index)
        log.starts = #log.starts > 1 and log.starts or nil
    end
end

-- The position in `page` of the first entry that ends at `time` or later.
local function seek(page, time)
    local low, high = 0, #page / SIZE
    while low < high do
        local middle = floor((low + high) / 2)
        if unpack(END, page, middle * SIZE + 1) < time then
            low = middle + 1
        else
            high = middle
        end
    end
    return low * SIZE + 1
end

local function page_for(log, time)
    local index = page_count(log)
    while index > 1 and log.starts[index] > time do
        index = index - 1
    end
    return index
end

local function find_first(log)
    local page = read(log, 1)
    log.first = page == "" and Batch.NEVER or unpack(END, page)
end

-- A page is cut only between cells, so a cell is always on one page.
local function store(log, index, page, grain)
    local middle = #page > MAX_PAGE and unpack(END, page, floor(#page / SIZE / 2) * SIZE + 1)
    local start = middle and middle - math.fmod(middle, grain)
    local cut = start and seek(page, start) or 1
    if cut > 1 then
        log.starts = log.starts or { 0 }
        if index == 1 and log.starts[1] >= start then
            redis.call("HDEL", Table.key(log.table), field(log, 1))
            log.starts[1] = 0
        end
        table.insert(log.starts, index + 1, start)
        write(log, index + 1, sub(page, cut))
        page = sub(page, 1, cut - 1)
    end
    write(log, index, page)
    if index == 1 then
        find_first(log)
    end
end

-- Returns the page of the cell that `ends` is in, with its index, and without this reserve's entry in
-- that cell. Then follow the position, the end and the amount of that entry, if there was one.
local function take_out(log, ends, reserve_id, grain)
    local start = ends - math.fmod(ends, grain)
    local index = page_for(log, start)
    local page = read(log, index)
    for at = start > log.last and #page + 1 or seek(page, start), #page, SIZE do
        local its_end, its_reserve, amount = unpack(ENTRY, page, at)
        if its_end >= start + grain then
            break
        elseif its_reserve == reserve_id then
            return index, sub(page, 1, at - 1) .. sub(page, at + SIZE), at, its_end, amount
        end
    end
    return index, page
end

local function put(page, at, ends, reserve_id, amount)
    return sub(page, 1, at - 1) .. pack(ENTRY, ends, reserve_id, amount) .. sub(page, at)
end

function Log.add(log, ends, reserve_id, amount, grain)
    if amount <= 0 then
        return
    end
    local index, page, _, old_end, old_amount = take_out(log, ends, reserve_id, grain)
    ends = old_end and old_end > ends and old_end or ends
    local at = ends >= log.last and #page + 1 or seek(page, ends + 1)
    store(log, index, put(page, at, ends, reserve_id, amount + (old_amount or 0)), grain)
    Usage.add(log.usage, reserve_id, amount)
    log.last = ends > log.last and ends or log.last
end

function Log.remove(log, ends, reserve_id, amount, grain)
    if amount <= 0 then
        return
    end
    local index, page, at, old_end, old_amount = take_out(log, ends, reserve_id, grain)
    if at then
        page = old_amount > amount and put(page, at, old_end, reserve_id, old_amount - amount) or page
        store(log, index, page, grain)
        Usage.add(log.usage, reserve_id, -math.min(amount, old_amount))
    end
end

function Log.first_end(log)
    return log.first < Batch.NEVER and log.first or nil
end

-- Removes the entries that have ended, soonest first. `on_each` gets the end, the reserve and the amount.
function Log.pop_ended(log, on_each)
    while log.first <= Batch.now do
        local page, at = read(log, 1), 1
        while at < #page do
            local ends, reserve_id, amount = unpack(ENTRY, page, at)
            if ends > Batch.now then
                break
            end
            Usage.add(log.usage, reserve_id, -amount)
            if on_each then
                on_each(ends, reserve_id, amount)
            end
            at = at + SIZE
        end
        write(log, 1, sub(page, at))
        find_first(log)
        if log.tail == "" and not log.starts then
            log.usage = {}
        end
    end
end

-- The first end for which `is_enough` holds. That gets the end, the reserve and the amount of each entry.
function Log.find(log, is_enough)
    for index = 1, page_count(log) do
        local page = read(log, index)
        for at = 1, #page, SIZE do
            local ends, reserve_id, amount = unpack(ENTRY, page, at)
            if is_enough(ends, reserve_id, amount) then
                return ends
            end
        end
    end
end

function Log.copy(log, name)
    local copy = Log.new(log.table, name)
    copy.usage, copy.first, copy.last = Usage.copy(log.usage), log.first, log.last
    copy.starts = log.starts and Usage.copy(log.starts)
    for index = 1, page_count(log) do
        write(copy, index, read(log, index))
    end
    return copy
end

function Log.delete_pages(log)
    for index = 1, page_count(log) - 1 do
        redis.call("HDEL", Table.key(log.table), field(log, index))
    end
end

-- Writes the pages that have changed. The rest is to be stored with the meter: see `Log.from_stored`.
function Log.save(log)
    for index = 1, log.changed and page_count(log) - 1 or 0 do
        if log.changed[log.starts[index]] then
            Table.set(log.table, field(log, index), log.pages[log.starts[index]])
        end
    end
    return log.usage, log.first, log.last, log.tail, log.starts or false
end

function Log.from_stored(table, name, usage, first, last, tail, starts)
    return {
        table = table, name = name, usage = usage, first = first, last = last, tail = tail, starts = starts,
    }
end

-- In the form of `Log` in Rust.
function Log.export(log)
    local entries = {}
    Log.find(log, function(ends, reserve_id, amount)
        entries[#entries + 1] = { ends, reserve_id, math.min(amount, 1e18) }
    end)
    return { entries = entries, usage = Usage.list(log.usage) }
end

return Log
