local server_time = redis.call('TIME')
-- Format the server's time plus `delay` seconds as RQ does. Redis's Lua has no date library, so
-- this is Howard Hinnant's `civil_from_days`, in which a year starts in March.
local function format_server_time(delay)
  local floor = math.floor
  local micros = server_time[2] + floor(delay * 1e6)
  local seconds = server_time[1] + floor(micros / 1e6)
  local days = floor(seconds / 86400) + 719468
  local day = days % 146097
  local year = floor((day - floor(day / 1460) + floor(day / 36524) - floor(day / 146096)) / 365)
  day = day - 365 * year - floor(year / 4) + floor(year / 100)
  local month = floor((5 * day + 2) / 153)
  return string.format('%04d-%02d-%02dT%02d:%02d:%02d.%06dZ',
    400 * floor(days / 146097) + year + floor(month / 10), (month + 2) % 12 + 1,
    day - floor((153 * month + 2) / 5) + 1,
    floor(seconds / 3600) % 24, floor(seconds / 60) % 60, seconds % 60, micros % 1e6)
end
