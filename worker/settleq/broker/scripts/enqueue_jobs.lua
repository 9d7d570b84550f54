-- Enqueue standard RQ jobs.
-- ARGV: queue name, the seconds until the commands' `deadline` or '', then each job's id and data.
local now, deadline_delay, job_ids = format_server_time(0), tonumber(ARGV[2]), {}

-- Overwrite the placeholder in `data`. No quote inside a field's text is escaped only once.
local function set_deadline(data)
  local clock_offset = tonumber(redis.call('GET', queue_name .. ':clock-offset')) or 0
  local deadline = format_server_time(deadline_delay + clock_offset)
  local _, key_end = string.find(data, '\\"deadline\\":\\"', 1, true)
  return string.sub(data, 1, key_end) .. deadline .. string.sub(data, key_end + #deadline + 1)
end

for i = 3, #ARGV, 2 do
  local data = deadline_delay and set_deadline(ARGV[i + 1]) or ARGV[i + 1]
  redis.call('HSET', format_job_key(ARGV[i]), 'data', data, 'origin', queue_name,
    'status', 'queued', 'created_at', now, 'enqueued_at', now)
  job_ids[#job_ids + 1] = ARGV[i]
end
redis.call('RPUSH', queue_key, unpack(job_ids))
redis.call('SADD', 'rq:queues', queue_key)
