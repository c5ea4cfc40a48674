-- Takes a lock if it is free, or has been handed to this owner. Sent again, it succeeds again.
-- Keys: the lock, its queue, and the last fence given in its slot. Arguments: the owner, the lease
-- in ms, the microseconds that it has waited (or '' if it will not wait), and its process's channel.
-- Reply: the fence, or nil if another owner holds the lock. It follows fence.lua.
--
-- The queue is a hash from each waiting owner to 'SINCE LAST_SEEN CHANNEL', in microseconds.
local QUEUE_MS = 3000

-- No name is acquired twice in one script call, so all that one call acquires can share a fence.
local fences = {}

return function(lock, queue, last_fence, owner, lease, waited, channel)
  local holder = redis.call('SET', lock, owner, 'NX', 'GET', 'PX', lease)
  if holder == owner then
    redis.call('PEXPIRE', lock, lease)
  elseif holder then
    if waited ~= '' then
      local time = redis.call('TIME')
      local now = time[1] * 1000000 + time[2]
      -- A request that was held up on its way would seem to have waited less.
      local known = tonumber((redis.call('HGET', queue, owner) or ''):match('%S*'))
      redis.call('HSET', queue, owner, string.format('%d %d %s', known or now - waited, now, channel))
      redis.call('PEXPIRE', queue, QUEUE_MS)
    end
    return
  end
  fences[last_fence] = fences[last_fence] or next_fence(last_fence)
  return fences[last_fence]
end
