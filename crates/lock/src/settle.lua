-- Renews or releases a lock, if it is still this owner's. Neither needs free memory.
-- Key: the lock. Arguments: the owner, and the new lease in ms, or nothing to release.
-- Reply: 1, or 0 if the lock is not this owner's.
return function(lock, owner, lease)
  if redis.call('GET', lock) ~= owner then
    return 0
  elseif lease then
    return redis.call('PEXPIRE', lock, lease)
  end
  return redis.call('DEL', lock)
end
