-- A Bloom filter in one string: a header of 128 bytes, then the bits. The header is 'B' (being
-- built) or 'R' (ready), the builder's token (32), the server's run ID (40), the number of bits (12).
-- Key: the filter. Arguments: an operation, and then
--   begin: the builder, the number of bits. Reply: 0 if another is building it, or else 1.
--   renew, stop: the builder. Reply: 1 if it was still building the filter, or else 0.
--   add: 8 bytes of hash for each key. Reply: nil.
--   finish: the builder. Reply: 1 if the filter is that builder's and now ready, or else 0.
--   check: hashes as for add. Reply: for each key, 1 if it cannot exist; nil if not ready.
--   discard: nothing. Reply: nil.
local HEADER_BITS, PROBES, DAY, BUILD_LEASE = 1024, 7, 86400, 30
local run_id

-- A restart or a failover can lose added keys, so a filter counts only where it was built.
local function this_server()
  run_id = run_id or redis.call('INFO', 'server'):match('run_id:(%x+)')
  return run_id
end

local function probe(filter, bits, hashes, at, command, ...)
  local first, stride = struct.unpack('>I4I4', hashes, at)
  for n = 0, PROBES - 1 do
    local bit = redis.call(command, filter, HEADER_BITS + (first + n * stride) % bits, ...)
    if bit == 0 and command == 'GETBIT' then
      return 1
    end
  end
  return 0
end

return function(filter, operation, argument, size)
  if operation == 'discard' then
    redis.call('UNLINK', filter)
    return
  end
  local header = redis.call('GETRANGE', filter, 0, 84)
  local state, builder, server = header:sub(1, 1), header:sub(2, 33), header:sub(34, 73)
  local bits = tonumber(header:sub(74))
  if operation == 'begin' then
    if builder == argument then
      return 1
    elseif state == 'B' and server == this_server() and redis.call('TTL', filter) <= BUILD_LEASE then
      return 0
    end
    header = string.format('B%s%s%012d', argument, this_server(), size)
    redis.call('SET', filter, header, 'EX', BUILD_LEASE)
    redis.call('SETBIT', filter, HEADER_BITS + size, 0)
    return 1
  elseif operation == 'renew' or operation == 'stop' then
    local is_own = state == 'B' and builder == argument
    return is_own and redis.call('EXPIRE', filter, operation == 'renew' and BUILD_LEASE or 0) or 0
  elseif operation == 'add' and bits then
    for at = 1, #argument, 8 do
      probe(filter, bits, argument, at, 'SETBIT', 1)
    end
  elseif operation == 'finish' then
    if builder ~= argument or server ~= this_server() then
      return 0
    end
    redis.call('SETRANGE', filter, 0, 'R')
    -- This bounds the harm of a writer that died before it added its key.
    redis.call('EXPIRE', filter, DAY)
    return 1
  elseif operation == 'check' and state == 'R' and server == this_server() then
    local absent = {}
    for at = 1, #argument, 8 do
      absent[#absent + 1] = probe(filter, bits, argument, at, 'GETBIT')
    end
    return absent
  end
end
