-- Renews one replica's lease, and tells it who is alive and what they have announced.
local prefix, member, session = ARGV[1], ARGV[2], ARGV[3]
local lease, settling_time, heard_until = tonumber(ARGV[4]), tonumber(ARGV[5]), ARGV[6]
local members, state = prefix .. 'members', prefix .. 'state'
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

-- If nobody has called lately, it was this server that was away. The replicas may all be alive and
-- using their permits, so none is written off and none may grow until they have had time to say so.
local last_call = tonumber(redis.call('HGET', state, 'last_call')) or 0
if now - last_call > lease / 2 then
  redis.call('HSET', state, 'settled_at', now + settling_time)
end
local is_settling = now < tonumber(redis.call('HGET', state, 'settled_at') or 0)
redis.call('HSET', state, 'last_call', now, member, session)
redis.call('ZADD', members, now + lease, member)
if not is_settling then
  for _, gone in ipairs(redis.call('ZRANGEBYSCORE', members, '-inf', now)) do
    redis.call('ZREM', members, gone)
    redis.call('HDEL', state, gone)
  end
end
redis.call('EXPIRE', members, 86400)
redis.call('EXPIRE', state, 86400)

local notices = redis.call('ZRANGEBYSCORE', prefix .. 'notices', '(' .. heard_until, '+inf')
local has_missed = (tonumber(redis.call('HGET', state, 'forgotten')) or 0) > tonumber(heard_until)
return {redis.call('ZCARD', members), is_settling and 1 or 0, time[1] * 1000000 + time[2], notices, has_missed and 1 or 0}
