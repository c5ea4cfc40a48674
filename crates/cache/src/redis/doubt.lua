-- Notes that a write to a key may still land. Key: its doubt. Argument: the time left in ms.
-- Reply: nil.
return function(doubt, left)
  if redis.call('PTTL', doubt) < tonumber(left) then
    redis.call('SET', doubt, '', 'PX', left)
  end
end
