-- Writes to KEYS[1] without changing it. From Redis 7.2 on, WAIT covers only what its own
-- connection wrote, so a step that found its work already done would otherwise count as
-- acknowledged while that work is on the primary alone.
local expiry = redis.call('PEXPIRETIME', KEYS[1])
if expiry > 0 then
  redis.call('PEXPIREAT', KEYS[1], string.format('%d', expiry))
elseif expiry == -1 then
  redis.call('EXPIRE', KEYS[1], 60)
  redis.call('PERSIST', KEYS[1])
else
  -- With memory full this is refused, and there is no record here to protect.
  redis.pcall('SET', KEYS[1], '')
  redis.call('DEL', KEYS[1])
end
