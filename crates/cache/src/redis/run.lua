-- Eight bytes that change when the server restarts or is replaced. Either can undo an invalidation,
-- so entries and leases end with these bytes, and count only while they match.
local run

local function this_run()
  if not run then
    local info = redis.pcall('INFO', 'server')
    run = type(info) == 'string' and info:match('run_id:(%x%x%x%x%x%x%x%x)') or 'not told'
  end
  return run
end
