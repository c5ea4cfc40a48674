-- Counts the processes that share a limit. Each has a key of its own with its latest stamp, which
-- tells it how much Redis remembers.
-- Reply: the count and the time in microseconds; or 0 and the stamp that is left, if data was lost.
local time = redis.call('TIME')
local micros = time[1] * 1000000 + time[2]
local now = math.floor(micros / 1000)

return function(processes, own, id, numbers)
  local acknowledged, stamp, counts_for, kept_for = struct.unpack('<dddd', numbers)
  local remembered = tonumber(redis.call('GET', own)) or 0
  -- Nothing is written, so that a repeat reports the loss too.
  if remembered < acknowledged then
    return { 0, remembered }
  end
  redis.call('SET', own, math.max(stamp, remembered), 'PX', kept_for)
  redis.call('ZADD', processes, now, id)
  redis.call('ZREMRANGEBYSCORE', processes, 0, now - counts_for)
  redis.call('PEXPIRE', processes, counts_for)
  return { redis.call('ZCARD', processes), micros }
end
