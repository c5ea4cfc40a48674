-- Takes an owner out of a lock's queue and, if it has the lock, hands that to the longest waiter or
-- else frees it. Sent again, it finds its owner in the slot's log of recent releases.
-- Keys: the lock, its queue, the log. With the lock's key three times, it only frees the lock.
-- Argument: the owner. Reply: the owner that has it now, '' if none, or nil if it was not ours.
local GONE_AFTER_US, TIME_TO_TAKE_MS, LOG_MS, LOG_BYTES = 3000000, 2000, 30000, 4194304

-- Calling Redis is most of a step's cost, so the steps of a call share what they can.
local locks, queues = {}, {}
for k = 1, #KEYS, 3 do
  locks[#locks + 1], queues[#queues + 1] = KEYS[k], KEYS[k + 1]
end
local holders, any_waits = redis.call('MGET', unpack(locks)), redis.call('EXISTS', unpack(queues)) > 0
local steps, freed, released, read = 0, {}, {}, {}

local function hand_over(lock, queue)
  local entries, time = redis.call('HGETALL', queue), redis.call('TIME')
  local now, first, first_since, first_channel = time[1] * 1000000 + time[2]
  for at = 1, #entries, 2 do
    local since, seen, channel = entries[at + 1]:match('(%S+) (%S+) (.*)')
    if now - seen > GONE_AFTER_US then
      redis.call('HDEL', queue, entries[at])
    elseif not first or tonumber(since) < first_since then
      first, first_since, first_channel = entries[at], tonumber(since), channel
    end
  end
  if first then
    redis.call('SET', lock, first, 'PX', TIME_TO_TAKE_MS)
    redis.call('HDEL', queue, first)
    -- A waiter that does not hear this finds out when it next asks.
    redis.pcall('PUBLISH', first_channel, first)
  end
  return first
end

local function step(lock, queue, log, owner)
  steps = steps + 1
  local has_queue = any_waits and queue ~= lock
  if has_queue then
    redis.call('HDEL', queue, owner)
    -- An earlier step of this call may have handed it over.
    holders[steps] = redis.call('GET', lock)
  end
  if holders[steps] ~= owner then
    read[log] = read[log] or (log ~= lock and redis.call('GET', log)) or ''
    return read[log]:find(owner, 1, true) and ''
  end
  if log ~= lock then
    released[log] = (released[log] or '') .. owner
  end
  local successor = has_queue and hand_over(lock, queue)
  if not successor then
    freed[#freed + 1] = lock
  end
  return successor or ''
end

local function finish()
  if #freed > 0 then
    redis.call('DEL', unpack(freed))
  end
  for log, owners in pairs(released) do
    if redis.call('APPEND', log, owners) > LOG_BYTES then
      redis.call('SET', log, redis.call('GETRANGE', log, -LOG_BYTES / 2, -1))
    end
    redis.call('PEXPIRE', log, LOG_MS)
  end
end

return step, finish
