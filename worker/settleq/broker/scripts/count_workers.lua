-- Return the number of live workers. ARGV: queue name.
-- RQ's set keeps the entry of a crashed worker, but that worker's own key expires.
local worker_count = 0
for _, worker_key in ipairs(redis.call('SMEMBERS', 'rq:workers:' .. queue_name)) do
  worker_count = worker_count + redis.call('EXISTS', worker_key)
end
return worker_count
