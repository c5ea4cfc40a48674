-- Sets how many slots a process holds: those that it has, and what there is room for of those that
-- it wants. The key is a hash of the processes. Times are in milliseconds.
-- Reply: the slots granted, or nil if data has been lost.
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
-- A process that waits asks more often than this.
local STILL_WAITS = 300
-- Handing a slot to another process leaves it idle for a moment, so small unfairness is borne.
local WAITED_MUCH_LONGER = 100

return function(key, own, id, numbers)
  local acknowledged, sequence, limit, lease, held, wanted, queue, waited =
    struct.unpack('<dddddddd', numbers)
  if (tonumber(redis.call('GET', own)) or 0) < acknowledged then
    return false
  end

  local free, since = limit - held, now - waited
  local holders = redis.call('HGETALL', key)
  for i = 1, #holders, 2 do
    local its_sequence, seen, holds, waiting, its_since = struct.unpack('<ddddd', holders[i + 1])
    if holders[i] == id then
      -- A step that timed out may arrive after its successor.
      if its_sequence > sequence then
        return 0
      end
    elseif seen + lease <= now then
      redis.call('HDEL', key, holders[i])
    else
      free = free - holds
      -- Without this a busy process would take back each slot that it frees, for ever.
      if waiting > 0 and seen + STILL_WAITS > now then
        if holds < held then
          free = free - math.min(waiting, math.ceil((held - holds) / 2))
        elseif holds == held and its_since + WAITED_MUCH_LONGER < since then
          free = free - 1
        end
      end
    end
  end

  local granted = math.max(math.min(wanted, free), 0)
  local waiting = math.min(wanted - granted, queue)
  redis.call('HSET', key, id, struct.pack('<ddddd', sequence, now, held + granted, waiting, since))
  redis.call('PEXPIRE', key, lease)
  return granted
end
