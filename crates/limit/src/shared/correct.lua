-- Follows window.lua or average.lua. `changes` has three doubles for each change: the entry to
-- refund, or else 0; how much longer a new cost counts; and the cost.
return function(key, marker, limit, length, changes)
  -- A repeat must not refund twice.
  if call('SET', marker, '', 'NX', 'PX', 30000) then
    correct(key, tonumber(limit), tonumber(length), changes)
  end
  return true
end
