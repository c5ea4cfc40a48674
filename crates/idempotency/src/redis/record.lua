-- One step on one idempotency record. `Entry::advance` in record.rs is the definition.
--
-- key     the record's key
-- index   the key of the index in index.lua, or `key` again if this script cannot reach that
-- action  'c' claim, 'r' renew, 'd' complete, 'x' release, 'g' read;
--         to reopen, 'o' and the old owner's token (16 bytes);
--         to take over, 't', the old owner's token and the settling delay in ms
-- new     the record to write, which also names the asker
-- ttl     ms until the new record expires
-- Reply   1 if applied. If refused, the record as it is: nil, a done record,
--         or {a pending record, the ms until it expires}.
--
-- A record is its format (1 byte), 'p' if pending, its owner (16 bytes), its fingerprint (32),
-- then the result or, if pending, the window in ms. In format 2, which only a pending record has, a
-- space and its detail follow. A pending record expires one window after its lease ends,
-- so the key's TTL is the only clock needed.
local call, sub = redis.call, string.sub
local PENDING, WITH_DETAIL = '\1p', '\2p'

-- One read serves all the steps of a script call. Each write keeps this table true.
local keys, records = KEYS, {}
local found = call('MGET', unpack(keys))
for i = 1, #found do
  records[keys[i]] = found[i]
end

local function step(key, index, action, new, ttl)
  local old, allowed = records[key], false
  local kind, verb = old and sub(old, 1, 2), sub(action, 1, 1)
  local names_owner = old and sub(old, 3, 18) == sub(action, 2, 17)
  if not old then
    allowed = verb == 'c' or verb == 'd'
  elseif kind ~= PENDING and kind ~= WITH_DETAIL then
    allowed = verb == 'o' and names_owner and sub(old, 1, 1) == '\1'
    if not allowed then
      return verb == 'd' and sub(old, 3, 18) == sub(new, 3, 18) and 1 or old
    end
  elseif sub(old, 3, 18) == sub(new, 3, 18) then
    allowed = verb ~= 'g'
  elseif verb == 't' and names_owner then
    local ms_in_doubt = tonumber(string.match(old, '^%d+', 51)) - call('PTTL', key)
    allowed = ms_in_doubt >= tonumber(sub(action, 18))
  end
  if kind == WITH_DETAIL and sub(new, 1, 2) == PENDING then
    new = WITH_DETAIL .. sub(new, 3) .. sub(old, (string.find(old, ' ', 51, true)))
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
