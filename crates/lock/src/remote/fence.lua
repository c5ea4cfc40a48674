-- Gives the next fence of a slot. Key: the last fence given there. Reply: the fence.
local function next_fence(last_fence)
  -- The clock keeps fences rising when the stored one is lost, and the stored one when the clock
  -- steps back. Microseconds stay exact in a double until the year 2255.
  local time = redis.call('TIME')
  local last = tonumber(redis.call('GET', last_fence)) or 0
  local fence = math.max(time[1] * 1000000 + time[2], last + 1)
  redis.call('SET', last_fence, string.format('%d', fence))
  return fence
end
