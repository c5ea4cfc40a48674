-- Releases a lock, if it is still this owner's. It needs no free memory.
-- Key: the lock. Argument: the owner. Reply: 1, or 0 if the lock is not this owner's.

-- Calling Redis is most of a step's cost, so the steps of a call share one read and one delete.
local holders, steps, ours = redis.call('MGET', unpack(KEYS)), 0, {}

local function step(lock, owner)
  steps = steps + 1
  if holders[steps] ~= owner then
    return 0
  end
  ours[#ours + 1] = lock
  return 1
end

local function finish()
  if #ours > 0 then
    redis.call('DEL', unpack(ours))
  end
end

return step, finish
