-- Removes an entry, voids its lease and tells other processes. It needs no free memory.
-- Keys: the entry, its lease. Arguments: the channel, the message. Reply: nil.
return function(entry, lease, channel, message)
  redis.call('UNLINK', entry, lease)
  -- An account that may not publish still invalidates; the message only makes it prompt.
  redis.pcall('PUBLISH', channel, message)
end
