-- Bars entries that were fetched before a purge from being stored after it.
write_even_if_full()
redis.call('HSET', ARGV[2], 'purged', ARGV[3])
keep(ARGV[2], 8 * 86400)
