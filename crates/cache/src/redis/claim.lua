-- Finds a key's entry, or else takes its lease. Sent again, it finds its own lease.
-- Keys: the entry, its lease. Arguments: the owner, the lease in ms, and the first 9 bytes of an
-- entry that counts as missing (or an empty string).
-- Reply: {'found', entry}, {'won', token} or {'busy', ''}.
local now

return function(entry, lease, owner, length, unwanted)
  local stored = redis.call('GET', entry)
  if stored and (unwanted == '' or (stored:sub(1, 9) .. ('\0'):rep(9)):sub(1, 9) ~= unwanted) then
    return { 'found', stored }
  end
  local token = redis.call('GET', lease)
  if not token then
    -- The time makes each grant unique. A copy of this step that was held up in the network could
    -- otherwise bring back a lease that an invalidation has voided.
    now = now or table.concat(redis.call('TIME'), '.')
    token = owner .. now
    redis.call('SET', lease, token, 'PX', length)
  end
  return token:sub(1, #owner) == owner and { 'won', token } or { 'busy', '' }
end
