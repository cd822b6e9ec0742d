-- For each key: a newer item than the caller's, or else who is buying it. With a lifetime given,
-- what nobody is buying is claimed for the caller.
local prefix, claimant, scope, lifetime = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local FREE, CLAIMED, ELSEWHERE = 0, 1, 2
local answers = {}
for n = 5, #ARGV, 2 do
  local item, claim = prefix .. 'item:' .. ARGV[n], prefix .. 'claim:' .. ARGV[n] .. scope
  local answer = FREE
  if (tonumber(redis.call('GETRANGE', item, 0, 15)) or -1) > tonumber(ARGV[n + 1]) then
    answer = redis.call('GETRANGE', item, 16, -1)
  else
    local owner = redis.call('GET', claim)
    local member, session = string.match(owner or '', '(%w+) (%w+)')
    -- A claim dies with its replica, or with the connection on which it would have been released.
    if owner and redis.call('HGET', prefix .. 'state', member) == session then
      answer = owner == claimant and FREE or ELSEWHERE
    elseif lifetime ~= '0' then
      redis.call('SET', claim, claimant, 'PX', lifetime)
      answer = CLAIMED
    end
  end
  table.insert(answers, answer)
end
return answers
