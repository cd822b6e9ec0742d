-- Changes what one replica has set aside for a consumer, and how much of that is on the wire, unless
-- it would pass the budget. Each replica has one record, and states its spending as a total, so
-- nothing is counted twice and a server that lost its data is put right by the next call.
write_even_if_full()
local DONE, SPENT, HELD = 0, 1, 2
local state, key, origin, member, session = ARGV[1] .. 'state', ARGV[2], ARGV[3], ARGV[4], ARGV[5]
local now, budget, change = tonumber(ARGV[6]), tonumber(ARGV[8]), tonumber(ARGV[9])
local spent = {}
for n = 11, #ARGV, 2 do
  spent[ARGV[n]] = tonumber(ARGV[n + 1])
end
local own = {
  member = member, session = session, reset = tonumber(ARGV[7]), spent = spent[origin],
  held = change, sent = tonumber(ARGV[10]), lost = 0, lost_until = 0,
}

local held, records = 0, redis.call('HGETALL', key)
for n = 1, #records, 2 do
  local whose, record = records[n], cmsgpack.unpack(records[n + 1])
  local is_alive = redis.call('HGET', state, record.member) == record.session
  -- What a dead replica had sent was probably billed. What it had only queued was not.
  local billed = (now < record.reset and record.spent + (is_alive and 0 or record.sent) or 0)
    + (now < record.lost_until and record.lost or 0)
  if whose ~= origin then
    spent[whose], held = math.max(spent[whose] or 0, billed), held + (is_alive and record.held or 0)
    if not is_alive and now >= record.reset then
      redis.call('HDEL', key, whose)
    end
  elseif record.member ~= member then
    -- This replica was killed, and its disk may have missed the last calls.
    billed = billed + (is_alive and now < record.reset and record.sent or 0)
    own.lost, own.lost_until = math.max(billed - own.spent, 0), record.reset
  else
    own.lost, own.lost_until = now < record.lost_until and record.lost or 0, record.lost_until
    if record.reset == own.reset then
      -- Calls can arrive out of order, and within a window the higher total is the later one.
      own.spent = math.max(own.spent, record.spent)
      spent[origin] = own.spent
    end
    if record.session == session then
      own.held, own.sent = own.held + record.held, own.sent + record.sent
    end
  end
end

local total = own.lost
for _, credits in pairs(spent) do
  total = total + credits
end
if budget >= 0 and total + held + own.held > budget then
  return total + change > budget and SPENT or HELD
end
redis.call('HSET', key, origin, cmsgpack.pack(own))
keep(key, 90000)
return DONE
