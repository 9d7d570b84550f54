-- The lease of one operation's run. ARGV: queue name, action, key, channel, token, TTL in ms.
-- The key holds the token of the run, or an empty string for a while after a release.
-- `acquire` takes a lease that is not held, and `inherit` only one that was released.
local action, key, channel, token, ttl = unpack(ARGV, 2)
local holder_token = redis.call('GET', key)

local function get_state()
  if holder_token == '' then return 'released' end
  if holder_token or redis.call('PUBSUB', 'NUMSUB', channel)[2] > 0 then return 'held' end
  return 'absent'
end

if action == 'renew' or action == 'release' then
  if not holder_token or holder_token == token then
    redis.call('SET', key, action == 'renew' and token or '', 'PX', ttl)
  end
  return
end
local state = get_state()
if (action == 'acquire' and state ~= 'held') or (action == 'inherit' and state == 'released') then
  redis.call('SET', key, token, 'PX', ttl)
  return 'acquired'
end
return state
