-- The index of pending records: a sorted set of each one's key followed by its owner, scored by the
-- second after which the record has expired. The steps of one script call share its writes.
local index_key, changes = nil, {}

-- index   the index's key
-- member  a record's key and its owner (16 bytes)
-- ttl     ms until the record expires, or '' if it is no longer pending
local function note(index, member, ttl)
  index_key, changes[member] = index, ttl
end

local function write_index()
  local added, removed, scores, now = {}, {}, {}, nil
  for member, ttl in pairs(changes) do
    if ttl == '' then
      removed[#removed + 1] = member
    else
      now = now or redis.call('TIME')[1]
      scores[ttl] = scores[ttl] or string.format('%d', now + ttl / 1000 + 1)
      added[#added + 1] = scores[ttl]
      added[#added + 1] = member
    end
  end
  if #removed > 0 then
    redis.call('ZREM', index_key, unpack(removed))
  end
  if now then
    redis.call('ZADD', index_key, unpack(added))
    -- Records that expire in doubt leave their members behind. Owners are random, so one call in 16
    -- clears those away.
    if string.byte(added[2], -1) < 16 then
      redis.call('ZREMRANGEBYSCORE', index_key, '-inf', '(' .. now)
    end
  end
end
