-- Stores an entry, if its lease still stands.
-- Keys: the entry, its lease. Arguments: the lease's token, the entry, its TTL in ms.
-- Reply: 1 if it was stored, or else 0.
return function(entry, lease, token, stored, ttl)
  if redis.call('GET', lease) ~= token then
    return 0
  end
  redis.call('SET', entry, stored, 'PX', ttl)
  redis.call('DEL', lease)
  return 1
end
