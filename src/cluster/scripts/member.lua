-- Renews one replica's lease, and tells it who is alive and what they have announced.
write_even_if_full()
local prefix, member, session = ARGV[1], ARGV[2], ARGV[3]
local lease, settling_time, heard_until = tonumber(ARGV[4]), tonumber(ARGV[5]), ARGV[6]
local data_prefix, version = ARGV[7], ARGV[8]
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
    redis.call('HDEL', data_prefix .. 'heard', gone)
  end
end
keep(members, 86400)
keep(state, 86400)

redis.call('HSET', data_prefix .. 'heard', member, string.format('%s %.0f', heard_until, now))
keep(data_prefix .. 'heard', 86400)

-- Replicas keep their versions in step, so that their writes are in order even if their clocks differ.
local data_state = data_prefix .. 'state'
local latest = redis.call('HGET', data_state, 'version') or '0'
if tonumber(latest) < tonumber(version) then
  redis.call('HSET', data_state, 'version', version)
end
keep(data_state, 8 * 86400)

for _, key in ipairs(redis.call('ZRANGEBYSCORE', prefix .. 'deadlines', '-inf', time[1], 'LIMIT', 0, 20)) do
  redis.call('UNLINK', key)
  redis.call('ZREM', prefix .. 'deadlines', key)
end

local notices = redis.call('ZRANGEBYSCORE', data_prefix .. 'notices', '(' .. heard_until, '+inf')
local has_missed = (tonumber(redis.call('HGET', data_state, 'forgotten_notice')) or 0) > tonumber(heard_until)
return {redis.call('ZCARD', members), is_settling and 1 or 0, time[1] * 1000000 + time[2], notices, has_missed and 1 or 0, latest}
