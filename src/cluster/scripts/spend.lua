-- Changes what one replica has set aside for a consumer, and how much of that is on the wire, unless
-- it would pass the budget. Each replica has one record, and states its spending as a total, so
-- nothing is counted twice and a server that lost its data is put right by the next call.
local state, key, origin, claimant = ARGV[1] .. 'state', ARGV[2], ARGV[3], ARGV[4]
local window, slack, budget = tonumber(ARGV[5]), tonumber(ARGV[6]), tonumber(ARGV[7])
local held, sent = tonumber(ARGV[8]), tonumber(ARGV[9])
local spent = {}
for n = 10, #ARGV, 2 do
  spent[ARGV[n]] = tonumber(ARGV[n + 1])
end

local total, records = 0, redis.call('HGETALL', key)
for n = 1, #records, 2 do
  local whose = records[n]
  local its_window, its_spent, its_held, its_sent, member, session =
    string.match(records[n + 1], '(%S+) (%S+) (%S+) (%S+) (%w+) (%w+)')
  local is_current = math.abs(its_window - window) <= slack
  if whose == origin then
    if member .. ' ' .. session == claimant then
      held, sent = held + its_held, sent + its_sent
    end
  elseif redis.call('HGET', state, member) == session then
    spent[whose] = math.max(spent[whose] or 0, is_current and tonumber(its_spent) or 0)
    total = total + its_held
  elseif is_current then
    -- What a dead replica had sent was probably billed. What it had only queued was not.
    spent[whose] = math.max(spent[whose] or 0, its_spent + its_sent)
  elseif tonumber(its_window) < window then
    redis.call('HDEL', key, whose)
  end
end
for _, credits in pairs(spent) do
  total = total + credits
end
if budget >= 0 and total + held > budget then
  return 0
end
local figures = string.format('%.0f %.0f %.0f %.0f ', window, spent[origin], held, sent)
redis.call('HSET', key, origin, figures .. claimant)
redis.call('EXPIRE', key, 90000)
return 1
