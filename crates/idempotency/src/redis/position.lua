-- One move of a business state machine. `Position::advance` in position.rs is its twin.
--
-- key    the thing's key
-- to     the state to enter
-- mover  the caller's token (16 bytes)
-- ttl    ms to keep the thing, or '' for ever
-- keep   how many bytes of earlier movers' tokens to keep
-- ...    the states that it may leave; none, to start a thing that does not exist
-- Reply  1 if this token made the move, now or before. Otherwise the current state, or nil.
--
-- The value is its format (1 byte), the state's length (1 byte), the state, then the tokens of
-- the latest movers, newest first.
local call, sub = redis.call, string.sub

return function(key, to, mover, ttl, keep, ...)
  local old, from, movers = call('GET', key), { ... }, ''
  if old then
    local format, length = string.byte(old, 1, 2)
    if format ~= 1 or not length then return 0 end
    local state, allowed = sub(old, 3, 2 + length), false
    movers = sub(old, 3 + length)
    for at = 1, #movers, 16 do
      if sub(movers, at, at + 15) == mover then return 1 end
    end
    for _, source in ipairs(from) do
      allowed = allowed or source == state
    end
    if not allowed then return state end
  elseif #from > 0 then
    return false
  end

  local new = string.char(1, #to) .. to .. mover .. sub(movers, 1, tonumber(keep))
  if ttl == '' then call('SET', key, new) else call('SET', key, new, 'PX', ttl) end
  return 1
end
