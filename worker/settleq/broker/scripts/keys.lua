local queue_name = ARGV[1]
local queue_key = 'rq:queue:' .. queue_name
local finished_key = 'rq:finished:' .. queue_name
local leases_key = queue_name .. ':leases'
local function format_job_key(job_id) return 'rq:job:' .. job_id end
local function format_results_key(job_id) return 'rq:results:' .. job_id end
local function format_lease_key(worker_name) return queue_name .. ':lease:' .. worker_name end
