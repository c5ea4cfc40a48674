-- Runs the function `step` once for each waiting step, and then `finish` if there is one. The
-- second argument of pcall is a placeholder for the list of one step's keys.
-- KEYS: `key_count` keys for each step. ARGV: the same number of arguments for each step.
-- Reply: one value or error for each step, in order.
local KEYS, ARGV, pcall, unpack = KEYS, ARGV, pcall, unpack
local steps = #KEYS / key_count
local arg_count = #ARGV / steps
local replies = {}
for i = 1, steps do
  local k, a = (i - 1) * key_count, (i - 1) * arg_count
  local ok, reply = pcall(step, STEP_KEYS, unpack(ARGV, a + 1, a + arg_count))
  if not ok and type(reply) ~= 'table' then
    reply = { err = tostring(reply) }
  end
  -- A nil would end the list early.
  replies[i] = reply or false
end
if finish then
  finish()
end
