-- Return the state of each job (its reply, PENDING or LOST), and delete the finished jobs.
-- ARGV: queue name, 1 to detect lost jobs, then job ids, oldest first.
-- The list ends early once the replies exceed 16 MiB.
local PENDING, LOST = 0, 1

local function is_in_flight(job_id)
  if redis.call('EXISTS', format_job_key(job_id)) == 0 then return false end
  for _, worker_name in ipairs(redis.call('ZRANGE', leases_key, 0, -1)) do
    if redis.call('LPOS', format_lease_key(worker_name), job_id) then return true end
  end
  return redis.call('LPOS', queue_key, job_id)
end

local detect_lost_jobs, remaining_bytes, states = ARGV[2] == '1', 16777216, {}
for i = 3, #ARGV do
  local job_id, state = ARGV[i], PENDING
  local entry = redis.call('XRANGE', format_results_key(job_id), '-', '+', 'COUNT', 1)[1]
  if entry then
    state = LOST
    local fields = entry[2]
    for j = 1, #fields, 2 do
      if fields[j] == 'return_value' then state = fields[j + 1] end
    end
    redis.call('DEL', format_results_key(job_id), format_job_key(job_id))
    redis.pcall('ZREM', finished_key, job_id)
  elseif detect_lost_jobs then
    -- The queue is FIFO, so every job after one that is in flight is in flight too.
    if is_in_flight(job_id) then detect_lost_jobs = false else state = LOST end
  end
  states[i - 2] = state
  if type(state) == 'string' then remaining_bytes = remaining_bytes - #state end
  if remaining_bytes < 0 then break end
end
return states
