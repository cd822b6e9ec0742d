-- Stores items and releases claims, in order. A release has no value.
local prefix, claimant = ARGV[1], ARGV[2]
for n = 3, #ARGV, 5 do
  local key, version, asked, lifetime, value = ARGV[n], ARGV[n + 1], ARGV[n + 2], ARGV[n + 3], ARGV[n + 4]
  local item, claim = prefix .. 'item:' .. key, prefix .. 'claim:' .. key
  if value == '' then
    if redis.call('GET', claim) == claimant then
      redis.call('DEL', claim)
    end
  elseif (tonumber(redis.call('GETRANGE', item, 0, 15)) or -1) <= tonumber(version)
    and (asked == '' or (tonumber(redis.call('GET', prefix .. 'written:' .. key)) or -1) < tonumber(asked)) then
    redis.pcall('SET', item, string.format('%016.0f', tonumber(version)) .. value, 'EX', lifetime)
  end
end
