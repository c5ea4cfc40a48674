-- The writes that are under way, for a build of the filter to include.
-- Key: a sorted set of them, each scored by when it began. Arguments: the write, which starts with
-- its key's hash, and for how many seconds to keep it, or 0 as it ends. Reply: nil.
return function(writes, write, seconds)
  if seconds == '0' then
    redis.call('ZREM', writes, write)
    return
  end
  local now = redis.call('TIME')[1]
  redis.call('ZREMRANGEBYSCORE', writes, '-inf', now - seconds)
  redis.call('ZADD', writes, now, write)
  redis.call('EXPIRE', writes, seconds)
end
