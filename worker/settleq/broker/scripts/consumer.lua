-- The worker's side of the queue.
-- ARGV: queue name, handler name, worker name, lease TTL in ms, then the handler's arguments.
--
-- A lease is a list of job ids, and the sorted set `leases_key` holds the expiry time of each
-- lease. Neither is under `rq:wip`, where RQ's registry clean-up would mark the jobs as failed.
--
-- When a lease expires, its jobs are requeued with a crash count. A job that has a crash count,
-- even 0, is isolated: it is leased alone. Only a crash with a single leased job increments it.
--
-- A producer can give any key of a job the wrong type or value, so those keys are used with pcall.

local current_worker, lease_ttl_ms = ARGV[3], tonumber(ARGV[4])
local database_outages_key = queue_name .. ':stalled'
local claim_numbers_key = queue_name .. ':claims'
local scheduled_key = 'rq:scheduled:' .. queue_name
local CRASH_COUNT_FIELD = 'settleq_deaths'
local EMPTY_JOB_DATA = '["settleq.apply",null,[""],{}]' -- RQ cannot load a job with no `data`.
local ATTRIBUTION_TTL_SECONDS = 86400
local MAX_EXPIRED_LEASES_PER_CLAIM = 16
local MAX_SCHEDULED_JOBS_PER_CLAIM = 1000
local now_ms = server_time[1] * 1000 + math.floor(server_time[2] / 1000)

-- This key holds the id of the job to which the crash of `worker_name` was attributed.
local function format_crash_attribution_key(worker_name)
  return queue_name .. ':blamed:' .. worker_name
end

local function has_job_data(job_id)
  return redis.pcall('HEXISTS', format_job_key(job_id), 'data') == 1
end

local function extend_lease(claim_number)
  redis.call('ZADD', leases_key, now_ms + lease_ttl_ms, current_worker)
  redis.call('HSET', claim_numbers_key, current_worker, claim_number)
end

-- Delete the lease of `worker_name`, and return whether that worker reported a database outage.
local function delete_lease(worker_name)
  redis.call('DEL', format_lease_key(worker_name))
  redis.call('ZREM', leases_key, worker_name)
  redis.call('HDEL', claim_numbers_key, worker_name)
  return redis.call('SREM', database_outages_key, worker_name) == 1
end

-- Move the jobs of `worker_name` to the front of the queue. If `has_crashed`, isolate them all,
-- and if there is only one, attribute the crash to it.
local function requeue_jobs(worker_name, has_crashed)
  local job_ids = redis.call('LRANGE', format_lease_key(worker_name), 0, -1)
  local had_database_outage = delete_lease(worker_name)
  local is_single_job = #job_ids == 1
  for i = #job_ids, 1, -1 do
    local job_id = job_ids[i]
    redis.call('LPUSH', queue_key, job_id)
    if has_crashed and not had_database_outage and has_job_data(job_id) then
      redis.pcall('HINCRBY', format_job_key(job_id), CRASH_COUNT_FIELD, is_single_job and 1 or 0)
      if is_single_job then
        local attribution_key = format_crash_attribution_key(worker_name)
        redis.call('SET', attribution_key, job_id, 'EX', ATTRIBUTION_TTL_SECONDS)
      end
    end
  end
end

-- A call from `current_worker` shows that its lease expired without a crash: the worker was
-- disconnected or stopped. Decrement the crash count of the job.
local function revert_crash_attribution()
  local job_id = redis.call('GETDEL', format_crash_attribution_key(current_worker))
  if job_id and has_job_data(job_id) then
    redis.pcall('HINCRBY', format_job_key(job_id), CRASH_COUNT_FIELD, -1)
  end
end

-- Return whether the lease is in the state that `current_worker` expects. A restart from a
-- snapshot can restore an older lease of the same length, so each claim has a number.
local function owns_lease(leased_count, claim_number)
  return tonumber(redis.call('HGET', claim_numbers_key, current_worker)) == claim_number
    and redis.call('LLEN', format_lease_key(current_worker)) == leased_count
end

-- Enqueue the due jobs of `enqueue_at` and `enqueue_in`. RQ's own scheduler would load each job.
local function enqueue_scheduled_jobs()
  for _, job_id in ipairs(redis.pcall('ZRANGEBYSCORE', scheduled_key, '-inf', server_time[1],
      'LIMIT', 0, MAX_SCHEDULED_JOBS_PER_CLAIM)) do
    local job_key = format_job_key(job_id)
    if has_job_data(job_id) then
      redis.call('HSET', job_key, 'status', 'queued', 'enqueued_at', format_server_time(0))
    end
    local is_at_front = redis.pcall('HGET', job_key, 'enqueue_at_front') == '1'
    redis.call(is_at_front and 'LPUSH' or 'RPUSH', queue_key, job_id)
    redis.call('ZREM', scheduled_key, job_id)
  end
end

local handlers = {}

-- Start a lease, or add to one that holds `leased_count` jobs.
-- ARGV[7..12]: the limits on jobs, on batch bytes and on one job's bytes, the prefix size, the crash
-- count that makes a job poison, and the limit on such a job's bytes.
-- Return the number of existing leases (-1 if the queue is suspended), the number of ids that were
-- dropped because their job is gone, then the data and the crash count of each job. Data over its
-- limit is replaced with its prefix, its size and its SHA-1.
function handlers.claim_jobs(leased_count, claim_number)
  local max_count, remaining_bytes = tonumber(ARGV[7]), tonumber(ARGV[8])
  local max_data_bytes, prefix_bytes = tonumber(ARGV[9]), tonumber(ARGV[10])
  local max_crash_count, max_poison_bytes = tonumber(ARGV[11]), tonumber(ARGV[12])
  local lease_key = format_lease_key(current_worker)
  if leased_count == 0 then
    -- The worker may never have received the response to its previous claim.
    if redis.call('EXISTS', lease_key) == 1 then requeue_jobs(current_worker, false) end
  elseif owns_lease(leased_count, claim_number - 1) then
    extend_lease(claim_number)
  else
    return {0, 0}
  end
  local expired_workers = redis.call(
    'ZRANGEBYSCORE', leases_key, '-inf', now_ms, 'LIMIT', 0, MAX_EXPIRED_LEASES_PER_CLAIM)
  for _, worker_name in ipairs(expired_workers) do
    if worker_name ~= current_worker or leased_count == 0 then requeue_jobs(worker_name, true) end
  end
  if redis.call('EXISTS', 'rq:suspended') == 1 then return {-1, 0} end
  enqueue_scheduled_jobs()

  local job_ids, dropped_count, response = {}, 0, {redis.call('ZCARD', leases_key), 0}
  for _, job_id in ipairs(redis.call('LRANGE', queue_key, 0, max_count - 1)) do
    local fields = redis.pcall('HMGET', format_job_key(job_id), 'data', CRASH_COUNT_FIELD)
    if not fields[1] and redis.call('EXISTS', format_job_key(job_id)) == 0 then
      dropped_count = dropped_count + 1
    else
      local data, crash_count = fields[1] or '', tonumber(fields[2] or nil)
      local is_isolated = crash_count ~= nil
      if is_isolated and #job_ids + leased_count > 0 then break end
      local is_poison = is_isolated and crash_count >= max_crash_count
      if #data > (is_poison and max_poison_bytes or max_data_bytes) then
        data = {string.sub(data, 1, prefix_bytes), #data, redis.sha1hex(data)}
        remaining_bytes = 0
      end
      local i = #job_ids + 1
      job_ids[i], response[2 * i + 1], response[2 * i + 2] = job_id, data, crash_count or 0
      remaining_bytes = remaining_bytes - #data
      if is_isolated or remaining_bytes <= 0 then break end
    end
  end
  response[2] = dropped_count
  if #job_ids + dropped_count > 0 then
    redis.call('LTRIM', queue_key, #job_ids + dropped_count, -1)
  end
  if #job_ids > 0 then
    redis.call('RPUSH', lease_key, unpack(job_ids))
    extend_lease(claim_number)
  end
  return response
end

-- Store the replies to the first jobs of the lease in RQ's format, if the worker still owns the
-- lease, and return whether it does. Publish the wake-ups in either case.
-- ARGV[7..11]: the result TTL, the end time, a MessagePack array, the suffix of the channel names,
-- and the result TTL of a download. The reply to each download follows: Lua hashes every string
-- that it creates, and would hash one in the array twice.
function handlers.send_replies(leased_count, claim_number)
  local result_ttl, ended_at, channel_suffix = ARGV[7], ARGV[8], ARGV[10]
  local replies, notifications, upload_indexes, download_indexes = unpack(cmsgpack.unpack(ARGV[9]))
  for n, i in ipairs(download_indexes) do replies[i] = ARGV[11 + n] end
  local is_lease_holder = owns_lease(leased_count, claim_number)
  if is_lease_holder then
    local expiry_time, finished_entries = tostring(server_time[1] + result_ttl), {}
    local job_ids = redis.call('LPOP', format_lease_key(current_worker), #replies)
    for i, job_id in ipairs(job_ids) do
      local results_key, job_key = format_results_key(job_id), format_job_key(job_id)
      if redis.pcall('XADD', results_key, '*', 'type', '1', 'return_value', replies[i]).err then
        redis.call('DEL', results_key)
        redis.call('XADD', results_key, '*', 'type', '1', 'return_value', replies[i])
      end
      redis.call('EXPIRE', results_key, result_ttl)
      redis.pcall('HSET', job_key, 'status', 'finished', 'ended_at', ended_at)
      redis.call('EXPIRE', job_key, result_ttl)
      finished_entries[2 * i - 1], finished_entries[2 * i] = expiry_time, job_id
    end
    -- A chunk must not stay in memory, even if its producer never deletes the job.
    for _, i in ipairs(upload_indexes) do
      redis.pcall('HSET', format_job_key(job_ids[i]), 'data', EMPTY_JOB_DATA)
    end
    for _, i in ipairs(download_indexes) do
      redis.call('EXPIRE', format_job_key(job_ids[i]), ARGV[11])
      redis.call('EXPIRE', format_results_key(job_ids[i]), ARGV[11])
      finished_entries[2 * i - 1] = tostring(server_time[1] + ARGV[11])
    end
    redis.pcall('ZADD', finished_key, unpack(finished_entries))
    redis.pcall('ZREMRANGEBYSCORE', finished_key, '-inf', server_time[1])
    redis.call('EXPIRE', finished_key, result_ttl)
    if leased_count == #replies then
      delete_lease(current_worker)
    else
      redis.call('SREM', database_outages_key, current_worker)
    end
  end
  for _, notification in ipairs(notifications) do
    -- `reply_index` is 0 if no reply describes this operation.
    local workspace_id, operation_id, wake_up, reply_index = unpack(notification)
    redis.call('PUBLISH', queue_name .. ':wake:' .. workspace_id .. channel_suffix, wake_up)
    redis.call('PUBLISH',
      queue_name .. ':news:' .. workspace_id .. ':' .. operation_id .. channel_suffix,
      replies[reply_index] or wake_up)
  end
  return is_lease_holder
end

function handlers.renew_lease()
  redis.call('ZADD', leases_key, 'XX', now_ms + lease_ttl_ms, current_worker)
end

-- The worker is waiting for its database, so a crash in this state is not caused by its jobs.
function handlers.mark_database_outage()
  if redis.call('ZSCORE', leases_key, current_worker) then
    redis.call('SADD', database_outages_key, current_worker)
  end
end

function handlers.release_lease(crash_flag)
  requeue_jobs(current_worker, crash_flag == 1)
end

-- At `maxmemory`, Redis rejects a script whose first write allocates memory, and runs any other
-- script to its end. This first write allocates none, so workers can always drain the queue.
revert_crash_attribution()
return handlers[ARGV[2]](tonumber(ARGV[5]), tonumber(ARGV[6]))
