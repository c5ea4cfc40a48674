-- Finds a key's entry, or else takes its lease. Sent again, it finds its own lease.
-- Keys: the entry, its lease, its doubt. Arguments: the owner, the lease in ms, the first 9 bytes of
-- an entry that counts as missing (or an empty string), and 1 to share a lease that another has.
-- Reply: {'found', entry, 0}, {'won', token, the doubt's time left in ms} or {'busy', '', 0}.
-- It follows run.lua.
local now

return function(entry, lease, doubt, owner, length, unwanted, shares)
  local stored = redis.call('GET', entry)
  if stored and stored:sub(-8) == this_run() then
    local start = stored:sub(1, math.min(9, #stored - 8))
    if (start .. ('\0'):rep(9)):sub(1, 9) ~= unwanted then
      return { 'found', stored, 0 }
    end
  end
  local token = redis.call('GET', lease)
  if not token or token:sub(-8) ~= this_run() then
    -- The time makes each grant unique. A copy of this step that was held up in the network could
    -- otherwise bring back a lease that an invalidation has voided.
    now = now or table.concat(redis.call('TIME'), '.')
    token = owner .. now .. this_run()
    redis.call('SET', lease, token, 'PX', length)
  end
  if token:sub(1, #owner) ~= owner and shares ~= '1' then
    return { 'busy', '', 0 }
  end
  return { 'won', token, redis.call('PTTL', doubt) }
end
