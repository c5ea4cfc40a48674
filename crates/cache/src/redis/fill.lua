-- Stores an entry, if its lease still stands.
-- Keys: the entry, its lease. Arguments: the lease's token, the entry, its TTL in ms.
-- Reply: 1 if it was stored, or else 0. It follows run.lua.
return function(entry, lease, token, stored, ttl)
  if redis.call('GET', lease) ~= token or token:sub(-8) ~= this_run() then
    return 0
  end
  redis.call('SET', entry, stored .. this_run(), 'PX', ttl)
  redis.call('DEL', lease)
  return 1
end
