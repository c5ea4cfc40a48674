-- Grants what a rate limit has room for, from `least` up to `wanted`. Times are in microseconds.
-- The key holds doubles: the total, and then the expiry and the cost of each entry, oldest first.
-- Reply: the cost granted and its entry's expiry; or 0 and the wait; or nil if data has been lost.
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local call, pack, unpack, ceil = redis.call, struct.pack, struct.unpack, math.ceil
local EMPTY = pack('<d', 0)
local heartbeats = {}

return function(key, own, numbers)
  local acknowledged, limit, least, wanted, lasts, step = unpack('<dddddd', numbers)
  heartbeats[own] = heartbeats[own] or tonumber(call('GET', own)) or 0
  if heartbeats[own] < acknowledged then
    return false
  end

  local window = call('GET', key) or EMPTY
  local total, at = unpack('<d', window)
  local wait = 0
  -- Drops what has expired, and then looks on to when there would be room.
  while at < #window do
    local expires, cost, after = unpack('<dd', window, at)
    if expires > now and total + least <= limit then
      break
    end
    total, at, wait = total - cost, after, expires - now
  end
  if wait > 0 or least > limit then
    return { 0, math.max(wait, 1) }
  end

  local granted = math.min(wanted, limit - total)
  local expires, cost, kept = ceil((now + lasts) / step) * step, granted, #window
  if at < #window then
    local last_expires, last_cost = unpack('<dd', window, #window - 15)
    if last_expires >= expires then
      expires, cost, kept = last_expires, last_cost + granted, #window - 16
    end
  end
  window = pack('<d', total + granted) .. window:sub(at, kept) .. pack('<dd', expires, cost)
  call('SET', key, window, 'PX', ceil((expires - now) / 1000) + 1)
  return { granted, expires }
end
