-- Leases one replica its part of an account's permits, and swaps ledgers with the others.
write_even_if_full()
local prefix, member, account = ARGV[1], ARGV[2], ARGV[3]
local limit, floor, lease = tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6])
local holding, asked, wanted = tonumber(ARGV[7]), tonumber(ARGV[8]), tonumber(ARGV[9])
local origin, ledger, heard_until = ARGV[10], ARGV[11], tonumber(ARGV[12])
local leases, ledgers = prefix .. 'permits:' .. account, prefix .. 'ledgers:' .. account
local time = redis.call('TIME')
local micros = time[1] * 1000000 + time[2]
local now = math.floor(micros / 1000)
local settled_at = tonumber(redis.call('HGET', prefix .. 'state', 'settled_at'))
local is_settling = not settled_at or now < settled_at

-- Every other member counts for at least the floor, which it may use without asking.
local room, others, kept = limit, {}, {}
for _, other in ipairs(redis.call('ZRANGE', prefix .. 'members', 0, -1)) do
  if other ~= member then
    local record = redis.call('HGET', leases, other) or ''
    local held, wants, at = string.match(record, '(%d+) (%d+) (%d+)')
    if not at or (now - tonumber(at) > lease and not is_settling) then
      held, wants = 0, 0
    else
      table.insert(kept, other)
      table.insert(kept, record)
    end
    room = room - math.max(tonumber(held), floor)
    table.insert(others, {other, tonumber(held), tonumber(wants)})
  end
end
local granted = math.max(holding, math.min(asked, is_settling and math.min(floor, room) or room))
redis.call('DEL', leases)
redis.call('HSET', leases, member, string.format('%d %d %.0f', granted, wanted, now), unpack(kept))
keep(leases, 86400)

-- A ledger outlives its replica, since what that replica spent is still spent.
local news, entries = {}, redis.call('HGETALL', ledgers)
for n = 1, #entries, 2 do
  local written = tonumber(string.sub(entries[n + 1], 1, 16))
  if micros - written > 90000 * 1000000 then
    redis.call('HDEL', ledgers, entries[n])
  elseif written > heard_until and entries[n] ~= origin then
    table.insert(news, string.sub(entries[n + 1], 17))
  end
end
if ledger ~= '' then
  redis.call('HSET', ledgers, origin, string.format('%016.0f', micros) .. ledger)
  keep(ledgers, 90000)
end
return {granted, others, micros, news}
