-- Takes a lock if it is free. Sent again, it finds its own token and succeeds again.
-- Keys: the lock, and the last fence given in its slot. Arguments: the owner, the lease in ms.
-- Reply: the fence, or nil if another owner holds the lock. It follows fence.lua.

-- No name is acquired twice in one script call, so all that one call acquires can share a fence.
local fences = {}

return function(lock, last_fence, owner, lease)
  local holder = redis.call('SET', lock, owner, 'NX', 'GET', 'PX', lease)
  if not holder or holder == owner then
    fences[last_fence] = fences[last_fence] or next_fence(last_fence)
    return fences[last_fence]
  end
end
