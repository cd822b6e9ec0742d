-- Leaves notices for the other replicas, which read the list with each renewal of their leases.
-- A notice of an invalidation also raises its group's cutoff, below which parts are not served.
write_even_if_full()
local prefix, time = ARGV[2], redis.call('TIME')
local state, notices, cutoffs = prefix .. 'state', prefix .. 'notices', prefix .. 'cutoffs'
local now = time[1] * 1000000 + time[2]
for n = 3, #ARGV, 3 do
  local notice, group, version = ARGV[n], ARGV[n + 1], ARGV[n + 2]
  if group ~= '' and (tonumber(redis.call('ZSCORE', cutoffs, group)) or 0) < tonumber(version) then
    redis.call('ZADD', cutoffs, version, group)
  end
  redis.call('ZADD', notices, string.format('%.0f', now), notice)
end

-- Keeps the newest of a list, and notes the score of the last one that is dropped.
local function trim(list, kept, field)
  local dropped = redis.call('ZRANGE', list, -kept - 1, -kept - 1, 'WITHSCORES')
  if dropped[2] then
    redis.call('HSET', state, field, dropped[2])
    redis.call('ZREMRANGEBYRANK', list, 0, -kept - 1)
  end
end
trim(notices, 10000, 'forgotten_notice')
trim(cutoffs, 100000, 'forgotten_cutoff')
keep(notices, 86400)
-- These two must outlive every entry.
keep(cutoffs, 8 * 86400)
keep(state, 8 * 86400)
return now
