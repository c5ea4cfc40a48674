-- Sets the time left on a lease, if it is still this owner's. Zero releases it.
-- Key: the lease. Arguments: the owner, the time in ms. Reply: nil.
return function(lease, owner, length)
  if redis.call('GETRANGE', lease, 0, #owner - 1) == owner then
    redis.call('PEXPIRE', lease, length)
  end
end
