-- Corrects the entries that take_turns.lua keeps. `changes` has three doubles for each change: the
-- expiry of an entry to refund, or else 0; how long a new cost lasts; and the cost.
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]

return function(key, marker, step, changes)
  -- A repeat must not refund twice.
  if not redis.call('SET', marker, '', 'NX', 'PX', 30000) then
    return true
  end
  local window, costs = redis.call('GET', key) or '', {}
  for at = 9, #window, 16 do
    local expires, cost = struct.unpack('<dd', window, at)
    costs[expires] = cost
  end
  for at = 1, #changes, 24 do
    local refunded, lasts, cost = struct.unpack('<ddd', changes, at)
    if refunded == 0 then
      local expires = math.ceil((now + lasts) / step) * step
      costs[expires] = (costs[expires] or 0) + cost
    elseif costs[refunded] then
      costs[refunded] = math.max(costs[refunded] - cost, 0)
    end
  end

  local order, entries, total = {}, {}, 0
  for expires in pairs(costs) do
    if expires > now then
      order[#order + 1] = expires
    end
  end
  table.sort(order)
  for i, expires in ipairs(order) do
    entries[i], total = struct.pack('<dd', expires, costs[expires]), total + costs[expires]
  end
  if #order > 0 then
    window = struct.pack('<d', total) .. table.concat(entries)
    redis.call('SET', key, window, 'PX', math.ceil((order[#order] - now) / 1000) + 1)
  end
  return true
end
