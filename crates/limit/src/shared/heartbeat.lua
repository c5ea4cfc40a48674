-- Counts the processes that share a limit. Each has a key of its own with its last heartbeat, which
-- tells it how much Redis remembers.
-- Reply: the heartbeat that was remembered, and the count, which is 0 if one has been lost.
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

return function(processes, own, id, numbers)
  local acknowledged, heartbeat, counts_for, kept_for = struct.unpack('<dddd', numbers)
  local remembered = tonumber(redis.call('GET', own)) or 0
  -- Nothing is written, so that a repeat reports the loss too.
  if remembered < acknowledged then
    return { remembered, 0 }
  end
  redis.call('SET', own, math.max(heartbeat, remembered), 'PX', kept_for)
  redis.call('ZADD', processes, now, id)
  redis.call('ZREMRANGEBYSCORE', processes, 0, now - counts_for)
  redis.call('PEXPIRE', processes, counts_for)
  return { remembered, redis.call('ZCARD', processes) }
end
