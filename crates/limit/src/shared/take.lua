-- Follows window.lua or average.lua. Grants what there is room for, from `least` up to `wanted`.
-- Reply: that of `take`, or nil if data has been lost.
local remembered, stamps = {}, {}

local function step(key, own, numbers)
  local acknowledged, stamp, given_up_at, limit, length, least, wanted, margin =
    unpack('<dddddddd', numbers)
  remembered[own] = remembered[own] or tonumber(call('GET', own)) or 0
  if remembered[own] < acknowledged then
    return false
  elseif given_up_at > 0 and now > given_up_at then
    -- After a stall, nobody is waiting for this grant.
    return { 0, 100000 }
  end
  local granted, entry_or_wait = take(key, limit, length, least, wanted, margin)
  if granted > 0 then
    stamps[own] = math.max(stamps[own] or remembered[own], stamp)
  end
  return { granted, entry_or_wait }
end

return step, function()
  for own, stamp in pairs(stamps) do
    call('SET', own, stamp, 'XX', 'KEEPTTL')
  end
end
