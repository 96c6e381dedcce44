-- The two ways in which scripts.rs sets up a module.
-- luacheck: ignore 211

local function eager(load)
    return load()
end

local function lazy(load)
    local meta = {}
    function meta.__index(_, name)
        meta.__index = load()
        return meta.__index[name]
    end
    return setmetatable({}, meta)
end

