-- A strict limit's count. The key holds doubles: the total, and then the time and the cost of each
-- entry, oldest first. Times are in microseconds, and are rounded up to keep the entries few.
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local call, pack, unpack, ceil = redis.call, struct.pack, struct.unpack, math.ceil

local function rounded(at, length)
  local step = ceil(length / 128)
  return ceil(at / step) * step
end

local function save(key, window, last, length)
  call('SET', key, window, 'PX', ceil((last + length - now) / 1000) + 1)
end

-- Gives the cost granted and its entry's time, or 0 and the wait.
local function take(key, limit, length, least, wanted, margin)
  local window = call('GET', key) or pack('<d', 0)
  local total, at = unpack('<d', window)
  local wait = 0
  -- Drops what has expired, and then looks on to when there would be room.
  while at < #window do
    local spent_at, cost, after = unpack('<dd', window, at)
    if spent_at + length > now and total + least <= limit then
      break
    end
    total, at, wait = total - cost, after, spent_at + length - now
  end
  if wait > 0 or least > limit then
    return 0, math.max(wait, 1)
  end

  local granted = math.min(wanted, limit - total)
  local entry, cost, kept = rounded(now + margin, length), granted, #window
  if at < #window then
    local last, last_cost = unpack('<dd', window, #window - 15)
    if last >= entry then
      entry, cost, kept = last, last_cost + granted, #window - 16
    end
  end
  save(key, pack('<d', total + granted) .. window:sub(at, kept) .. pack('<dd', entry, cost), entry, length)
  return granted, entry
end

local function correct(key, _, length, changes)
  local window, costs = call('GET', key) or '', {}
  for at = 9, #window, 16 do
    local entry, cost = unpack('<dd', window, at)
    costs[entry] = cost
  end
  for at = 1, #changes, 24 do
    local refunded, lasts, cost = unpack('<ddd', changes, at)
    if refunded == 0 then
      local entry = rounded(now + lasts - length, length)
      costs[entry] = (costs[entry] or 0) + cost
    elseif costs[refunded] then
      costs[refunded] = math.max(costs[refunded] - cost, 0)
    end
  end

  local order, entries, total = {}, {}, 0
  for entry in pairs(costs) do
    if entry + length > now then
      order[#order + 1] = entry
    end
  end
  table.sort(order)
  for i, entry in ipairs(order) do
    entries[i], total = pack('<dd', entry, costs[entry]), total + costs[entry]
  end
  if #order > 0 then
    save(key, pack('<d', total) .. table.concat(entries), order[#order], length)
  end
end
