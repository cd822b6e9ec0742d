-- Says whether every other live replica has acted on the notices up to a given time.
local heard, member, wanted, lease = ARGV[1] .. 'heard', ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
local time = redis.call('TIME')
local now, records = time[1] * 1000 + math.floor(time[2] / 1000), redis.call('HGETALL', heard)
for n = 1, #records, 2 do
  local heard_until, seen_at = string.match(records[n + 1], '(%d+) (%d+)')
  if records[n] ~= member and now - tonumber(seen_at) <= lease and tonumber(heard_until) < wanted then
    return 0
  end
end
return 1
