#!lua flags=allow-oom
-- Returns false if a process is at work. Otherwise none of format 1 can start from now on.
local shared = read_hash(key.format())
if now - (shared.reaped_at or 0) < args.quiet_seconds then return false end

local carried = {
  id = args.id or shared.id, paired = shared.probe and 'yes', serial = shared.serial,
  webhook_secret = shared.webhook_secret, link_secret = shared.link_secret, moderation = shared.moderation,
  used_at = shared.witnessed_at, used_by = shared.witnessed_by,
}
for name, value in pairs(carried) do redis.call('HSET', key.installation(), name, value) end
if redis.call('EXISTS', 'inkmill:keys') == 1 then redis.call('RENAME', 'inkmill:keys', key.api_keys()) end

-- A process that was paused never reads the format again, so these values stay for good. With them it can
-- number no job, trusts no store, neither finds a key nor takes itself for open, and never deletes files.
-- The id is not UTF-8, since a process that could read it might write it into the store's marker.
redis.call('DEL', key.format(), 'inkmill:group_receivers')
redis.call('HSET', key.format(), 'format', args.next_stage, 'serial', 'migrated', 'id', '\255')
for _, name in ipairs({ 'keys', 'turn:expire', 'turn:sweep' }) do
  redis.call('SET', 'inkmill:' .. name, 'migrated')
end
return true
