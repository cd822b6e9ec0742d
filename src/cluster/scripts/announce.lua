-- Leaves notices for the other replicas, which read the list with each renewal of their leases.
-- A notice of a write also removes the URL's answers, and bars any that were asked for before it.
local prefix, bar_lifetime, time = ARGV[1], ARGV[2], redis.call('TIME')
local notices, now = prefix .. 'notices', string.format('%.0f', time[1] * 1000000 + time[2])
for n = 3, #ARGV, 3 do
  local notice, key, written = ARGV[n], ARGV[n + 1], ARGV[n + 2]
  if key ~= '' then
    local bar = prefix .. 'written:' .. key
    redis.call('UNLINK', prefix .. 'item:' .. key)
    if (tonumber(redis.call('GET', bar)) or -1) < tonumber(written) then
      redis.call('SET', bar, written, 'PX', bar_lifetime)
    end
  end
  redis.call('ZADD', notices, now, notice)
end
redis.call('EXPIRE', notices, 86400)
-- A replica that had not heard all that is dropped here learns so from `forgotten`.
local dropped = redis.call('ZRANGE', notices, -10001, -10001, 'WITHSCORES')
if dropped[2] then
  redis.call('HSET', prefix .. 'state', 'forgotten', dropped[2])
  redis.call('ZREMRANGEBYRANK', notices, 0, -10001)
end
