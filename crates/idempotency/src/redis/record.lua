-- One step on one idempotency record. `Entry::advance` in record.rs is the definition.
--
-- key     the record's key
-- action  'c' claim, 'r' renew, 'd' complete, 'x' release, 'g' read, 'l' read only if pending, or
--         for a take-over 't', the old owner's token (16 bytes) and the settling delay in ms
-- new     the record to write, which also names the asker
-- ttl     ms until the new record expires
-- Reply   1 if applied. If refused, the record as it is: nil, a done record,
--         or {a pending record, the ms until it expires}.
--
-- A record is its format (1 byte), 'p' if pending, its owner (16 bytes), its fingerprint (32),
-- then the result or, if pending, the window in ms. A pending record expires one window after its
-- lease ends, so the key's TTL is the only clock needed.
local call, sub = redis.call, string.sub
local PENDING = '\1p'

local function ms_in_doubt(key, record)
  return tonumber(sub(record, 51)) - call('PTTL', key)
end

return function(key, action, new, ttl)
  local old
  if action == 'c' then
    old = redis.pcall('SET', key, new, 'NX', 'GET', 'PX', ttl)
    if not old then return 1 end
    if type(old) == 'table' then
      -- With memory full, SET fails even for a key that exists. Replays must go on.
      local refusal = old
      old = call('GET', key)
      if not old then return refusal end
    end
  elseif action == 'l' then
    return call('GETRANGE', key, 0, 1) == PENDING and { call('GET', key), call('PTTL', key) }
  else
    old = call('GET', key)
  end

  local write
  if not old then
    write = action == 'd'
  elseif sub(old, 1, 2) ~= PENDING then
    if action == 'd' and sub(old, 3, 18) == sub(new, 3, 18) then return 1 end
    return old
  elseif sub(old, 3, 18) == sub(new, 3, 18) then
    if action == 'x' then return call('DEL', key) end
    write = action ~= 'g'
  elseif sub(action, 2, 17) == sub(old, 3, 18) then
    write = ms_in_doubt(key, old) >= tonumber(sub(action, 18))
  end

  if write then
    call('SET', key, new, 'PX', ttl)
    return 1
  end
  return old and { old, call('PTTL', key) }
end
