-- Stores parts of entries and releases claims, in order. A release has no value.
-- Returns whether Redis is full.
-- An entry is a hash with a field `VERSION:NAME` for each part. A part replaces an older one of its name.
local prefix, claimant, MAX_PARTS = ARGV[1], ARGV[2], 32
local purged = tonumber(redis.call('HGET', prefix .. 'state', 'purged')) or 0
-- This must be the first write, since no later one is refused.
local is_full = redis.pcall('SET', prefix .. 'room', 1, 'PX', 1).err ~= nil

local function store(item, version, name, lifetime, value)
  local fields = redis.call('HKEYS', item)
  local replaced, oldest, oldest_version
  for _, field in ipairs(fields) do
    local theirs, their_name = string.match(field, '(%d+):(.*)')
    if their_name == name then
      if tonumber(theirs) >= tonumber(version) then
        return
      end
      replaced = field
    elseif not oldest or tonumber(theirs) < oldest_version then
      oldest, oldest_version = field, tonumber(theirs)
    end
  end
  replaced = replaced or (#fields >= MAX_PARTS and oldest)
  if replaced then
    redis.call('HDEL', item, replaced)
  end
  if is_full then
    -- Another part may hold an older copy of the same days.
    return redis.call('UNLINK', item)
  end
  redis.call('HSET', item, version .. ':' .. name, value)
  if redis.call('TTL', item) < tonumber(lifetime) then
    redis.call('EXPIRE', item, lifetime)
  end
end

for n = 3, #ARGV, 5 do
  local key, version, name, lifetime, value = ARGV[n], ARGV[n + 1], ARGV[n + 2], ARGV[n + 3], ARGV[n + 4]
  local claim = prefix .. 'claim:' .. key
  if value == '' then
    if string.sub(redis.call('GET', claim) or '', 1, #claimant) == claimant then
      redis.call('DEL', claim)
    end
  elseif tonumber(version) >= purged then
    store(prefix .. 'item:' .. key, version, name, lifetime, value)
  end
end
return is_full and 1 or 0
