-- Renews a lock, if it is still this owner's. It needs no free memory.
-- Key: the lock. Arguments: the owner, the lease in ms.
-- Reply: 1, or 0 if the lock is not this owner's.
return function(lock, owner, lease)
  return redis.call('GET', lock) == owner and redis.call('PEXPIRE', lock, lease) or 0
end
