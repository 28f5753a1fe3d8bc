#!lua
-- Add a chunk to the audio of each of some jobs. One that is repeated, or that would leave a gap, adds nothing.
-- The stored file is what lasts, so no listener should wait for Redis's disk.
redis.set_repl(redis.REPL_REPLICA)
local played = {}
for i, chunk in ipairs(args.chunks) do
  local job, audio = key.job(chunk.id), key.audio(chunk.id, chunk.token)
  if redis.call('HGET', job, 'token') == chunk.token and redis.call('LLEN', audio) == chunk.number then
    redis.call('RPUSH', audio, ARGV[#ARGV - #args.chunks + i])
    if chunk.number == 0 then redis.call('HSET', job, 'playing', chunk.content_type) end
    played[#played + 1] = chunk.id
  end
end
if played[1] then redis.call('PUBLISH', key.changes(), table.concat(played, ' ')) end
