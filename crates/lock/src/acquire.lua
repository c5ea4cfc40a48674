-- Takes a lock if it is free. Sent again, it finds its own token and succeeds again.
-- Keys: the lock, and the last fence given in its slot. Arguments: the owner, the lease in ms.
-- Reply: the fence, or nil if another owner holds the lock.

-- No name is acquired twice in one script call, so all that one call acquires can share a fence.
local fences = {}

local function next_fence(last_fence)
  -- The clock keeps fences rising when the stored one is lost, and the stored one when the clock
  -- steps back. Microseconds stay exact in a double until the year 2255.
  local time = redis.call('TIME')
  local last = tonumber(redis.call('GET', last_fence)) or 0
  local fence = math.max(time[1] * 1000000 + time[2], last + 1)
  redis.call('SET', last_fence, string.format('%d', fence))
  fences[last_fence] = fence
  return fence
end

return function(lock, last_fence, owner, lease)
  local holder = redis.call('SET', lock, owner, 'NX', 'GET', 'PX', lease)
  if not holder or holder == owner then
    return fences[last_fence] or next_fence(last_fence)
  end
end
