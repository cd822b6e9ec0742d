-- Every script begins with this. Those that coordinate have the coordination prefix in ARGV[1].

-- A full Redis refuses a script's first write unless it frees memory, and then allows the rest.
-- Coordination takes little room and must go on, so its scripts call this first.
local function write_even_if_full()
  redis.call('DEL', ARGV[1] .. 'nothing')
end

-- Redis evicts keys that have an expiry, so coordination keys have none. They are listed with
-- their deadlines instead, and each renewal deletes some that are past.
local function keep(key, seconds)
  redis.call('PERSIST', key)
  redis.call('ZADD', ARGV[1] .. 'deadlines', redis.call('TIME')[1] + seconds, key)
end

