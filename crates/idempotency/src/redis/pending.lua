-- Reads a record only if it is pending, so that a listing fetches no results.
--
-- key    the record's key
-- Reply  nil, or {the record, the ms until it expires}.
return function(key)
  return redis.call('GETRANGE', key, 1, 1) == 'p' and { redis.call('GET', key), redis.call('PTTL', key) }
end
