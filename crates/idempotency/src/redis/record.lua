-- One step on one idempotency record. `Entry::advance` in record.rs is the definition.
--
-- key     the record's key
-- index   the key of the index in index.lua, or `key` again if this script cannot reach that
-- action  'c' claim, 'r' renew, 'd' complete, 'x' release, 'g' read, or for a take-over
--         't', the old owner's token (16 bytes) and the settling delay in ms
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

-- One read serves all the steps of a script call. Each write keeps this table true.
local keys, records = KEYS, {}
local found = call('MGET', unpack(keys))
for i = 1, #found do
  records[keys[i]] = found[i]
end

local function step(key, index, action, new, ttl)
  local old, allowed = records[key], false
  if not old then
    allowed = action == 'c' or action == 'd'
  elseif sub(old, 1, 2) ~= PENDING then
    return action == 'd' and sub(old, 3, 18) == sub(new, 3, 18) and 1 or old
  elseif sub(old, 3, 18) == sub(new, 3, 18) then
    allowed = action ~= 'g'
  elseif sub(old, 3, 18) == sub(action, 2, 17) then
    local ms_in_doubt = tonumber(sub(old, 51)) - call('PTTL', key)
    allowed = ms_in_doubt >= tonumber(sub(action, 18))
  end

  if not allowed then
    return old and { old, call('PTTL', key) }
  elseif action == 'x' then
    call('DEL', key)
    records[key] = false
  else
    call('PSETEX', key, ttl, new)
    records[key] = new
  end
  if index ~= key then
    if old then note(index, key .. sub(old, 3, 18), '') end
    if action ~= 'x' and action ~= 'd' then note(index, key .. sub(new, 3, 18), ttl) end
  end
  return 1
end

return step, write_index
