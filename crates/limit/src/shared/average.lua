-- An average's count: a debt that is paid off at `limit` in each `length`. The key holds two
-- doubles, the debt and its time. Times are in microseconds.
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local call, pack, unpack, max = redis.call, struct.pack, struct.unpack, math.max

local function load(key, rate)
  local debt, at = unpack('<dd', call('GET', key) or pack('<dd', 0, 0))
  return max(debt - max(now - at, 0) * rate, 0)
end

local function save(key, debt, rate)
  call('SET', key, pack('<dd', debt, now), 'PX', math.min(math.ceil(debt / rate / 1000) + 1, 2 ^ 42))
end

-- Gives the cost granted and 1, or 0 and the wait.
local function take(key, limit, length, least, wanted)
  local rate = limit / length
  local debt = load(key, rate)
  if debt + least > limit then
    return 0, math.min(math.ceil((debt + least - limit) / rate), 2 ^ 52)
  end
  local granted = math.min(wanted, math.floor(limit - debt))
  save(key, debt + granted, rate)
  return granted, 1
end

local function correct(key, limit, length, changes)
  local rate = limit / length
  -- New costs come oldest first, and have been paid off in part since they were spent.
  local debt, added, spent_at = load(key, rate), 0, 0
  for at = 1, #changes, 24 do
    local refunded, lasts, cost = unpack('<ddd', changes, at)
    if refunded == 0 then
      added, spent_at = max(added - (lasts - spent_at) * rate, 0) + cost, lasts
    else
      debt = debt - cost
    end
  end
  save(key, max(debt + max(added - max(length - spent_at, 0) * rate, 0), 0), rate)
end
