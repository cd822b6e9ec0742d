-- For each key: the parts of its entry that the caller lacks, and who is fetching it. A key that
-- nobody is fetching is claimed for the caller, if it asks and has not just been given new parts.
write_even_if_full()
local state, prefix, claimant, lifetime, insists = ARGV[1] .. 'state', ARGV[2], ARGV[3], ARGV[4], ARGV[5] == '1'
local FREE, CLAIMED, ELSEWHERE, TOO_LARGE, room = 0, 1, 2, 3, tonumber(ARGV[6])
local forgotten = tonumber(redis.call('HGET', prefix .. 'state', 'forgotten_cutoff')) or 0
local answers = {}
for n = 7, #ARGV, 5 do
  local key, group, at_least, known, terms = ARGV[n], ARGV[n + 1], tonumber(ARGV[n + 2]), ARGV[n + 3], ARGV[n + 4]
  local item, claim, parts = prefix .. 'item:' .. key, prefix .. 'claim:' .. key, {}
  local bytes, fields = 0, redis.call('HKEYS', item)
  local cutoff = #fields > 0 and tonumber(redis.call('ZSCORE', prefix .. 'cutoffs', group)) or 0
  for _, field in ipairs(fields) do
    local version = string.match(field, '%d+')
    if tonumber(version) < math.max(cutoff, forgotten) then
      redis.call('HDEL', item, field)
    elseif tonumber(version) >= at_least and not string.find(known, version, 1, true) then
      table.insert(parts, field)
      bytes = bytes + redis.call('HSTRLEN', item, field)
    end
  end

  local owner, theirs = string.match(redis.call('GET', claim) or '', '(%w+ %w+) (.*)')
  local member, session = string.match(owner or '', '(%w+) (%w+)')
  local answer = FREE
  if bytes > room then
    answer, parts, bytes = TOO_LARGE, {}, 0
  -- A claim dies with its replica, or with the connection on which it would have been released.
  elseif owner and redis.call('HGET', state, member) == session then
    answer = owner == claimant and FREE or ELSEWHERE
  elseif terms ~= '' and (insists or #parts == 0) then
    redis.call('SET', claim, claimant .. ' ' .. terms, 'PX', lifetime)
    answer = CLAIMED
  end
  room = room - bytes
  for at, field in ipairs(parts) do
    parts[at] = redis.call('HGET', item, field)
  end
  table.insert(answers, {answer, theirs or '', parts})
end
return answers
