"""The Lua scripts. ARGV[1] is always the app's key prefix.

Redis does not roll back a script that fails midway, so nothing may fail after an instance's first
write: `REGISTER` has proved that every command is permitted, `COMMIT` checks the keys' types
beforehand, and Redis applies its memory limit only to a script's first write. No script uses
`unpack`, which overflows Lua's stack at about 8,000 values.
"""

import hashlib

from perdure_sidecar.core.records import Section
from perdure_sidecar.stores.redis.members import INDEXES

FORMAT = 1
APPLIED, CONFLICT, DAMAGED = range(3)
ROW_ARGUMENTS = 6 + len(INDEXES)
"""How many of a write's arguments describe its new row."""

_INDEXES = ", ".join(map(repr, INDEXES))


class Script:
    """A Lua script and its SHA-1 digest, by which `RedisDriver` runs it once Redis has it."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.digest = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()


REGISTER = Script(f"""
local meta, probe = ARGV[1] .. 'meta', ARGV[1] .. 'probe'
local format = redis.call('HGET', meta, 'format')
if format and format ~= '{FORMAT}' then return {{format, ''}} end

-- A deletion comes first, since it is allowed even when memory is full.
redis.call('DEL', probe)
redis.call('TYPE', probe)
redis.call('HMGET', probe, '')
redis.call('HGETALL', probe)
redis.call('ZRANGEBYLEX', probe, '-', '+')
redis.call('HDEL', probe, '')
redis.call('ZREM', probe, '')
redis.call('ZADD', probe, 0, '')
redis.call('DEL', probe)

local identity = redis.call('HGET', meta, 'identity') or ARGV[2]
redis.call('HSET', meta, 'format', '{FORMAT}', 'identity', identity)
return {{'{FORMAT}', identity}}
""")

_COMMIT = f"""
local prefix, sections = ARGV[1], {max(Section)}
local indexes = {{{_INDEXES}}}
for _, index in ipairs(indexes) do redis.call('ZRANGEBYLEX', prefix .. index, '-', '-') end

local function entries(section, id) return prefix .. 'entries:' .. section .. ':' .. id end

local function is_hash(key)
  local kind = redis.call('TYPE', key).ok
  return kind == 'hash' or kind == 'none'
end

-- From ARGV[at]: id, expected fence, sections to clear, sections to change, removal count,
-- put count, new fence, summary, header, shard, status, creation, and one member for each index.
local function apply(at, removals, puts, finish)
  local id, fence = ARGV[at], ARGV[at + 6]
  local key = prefix .. 'instance:' .. id
  if not is_hash(key) then return {DAMAGED} end
  local stored = redis.call('HMGET', key, {_INDEXES}, 'fence')
  if (stored[#indexes + 1] or '') ~= ARGV[at + 1] then return {CONFLICT} end
  for section in string.gmatch(ARGV[at + 3], '%d+') do
    if not is_hash(entries(section, id)) then return {DAMAGED} end
  end

  if fence == '' then
    redis.call('DEL', key, prefix .. 'claims:' .. id)
    for section = 0, sections do redis.call('DEL', entries(section, id)) end
  else
    redis.call('HSET', key, 'fence', fence, 'summary', ARGV[at + 7], 'header', ARGV[at + 8],
      'shard', ARGV[at + 9], 'status', ARGV[at + 10], 'created', ARGV[at + 11])
    for section in string.gmatch(ARGV[at + 2], '%d+') do redis.call('DEL', entries(section, id)) end
    for i = removals, puts - 1, 2 do redis.call('HDEL', entries(ARGV[i], id), ARGV[i + 1]) end
    for i = puts, finish - 1, 3 do
      redis.call('HSET', entries(ARGV[i], id), ARGV[i + 1], ARGV[i + 2])
    end
  end
  for i, index in ipairs(indexes) do
    local old, new = stored[i] or '', ARGV[at + 11 + i]
    if old ~= new then
      if old ~= '' then redis.call('ZREM', prefix .. index, old) end
      if new ~= '' then redis.call('ZADD', prefix .. index, 0, new) end
      if fence ~= '' then redis.call('HSET', key, index, new) end
    end
  end
  return {APPLIED}
end

local outcomes, at = {{}}, 2
while at <= #ARGV do
  local removals = at + {6 + ROW_ARGUMENTS}
  local puts = removals + 2 * ARGV[at + 4]
  local finish = puts + 3 * ARGV[at + 5]
  outcomes[#outcomes + 1] = apply(at, removals, puts, finish)
  at = finish
end
return outcomes
"""
COMMIT = Script(_COMMIT)
# A full Redis allows a deletion, and then whatever else the same script writes.
COMMIT_DESPITE_LIMIT = Script("redis.call('DEL', ARGV[1] .. 'probe')" + _COMMIT)

# `read` gives an instance's row, or nil if it has none. Any field but the id may be missing, since
# another program may have changed the key. `holds` is a rough test of the filters on text, which
# keeps most rows that fail them off the network.
_READING = """
local SUMMARY, STATUS, CREATED, SHARD = 2, 5, 6, 8

local function read(id)
  local key = ARGV[1] .. 'instance:' .. id
  local stored = redis.pcall(
    'HMGET', key, 'summary', 'header', 'fence', 'status', 'created', 'due', 'shard')
  if not stored[1] and redis.call('TYPE', key).ok == 'none' then return nil end
  local row = {id}
  for i = 1, 7 do row[i + 1] = stored[i] or false end
  return row
end

local function holds(row, first, last)
  for i = first, last do
    if not string.find(row[SUMMARY] or '', ARGV[i], 1, true) then return false end
  end
  return true
end
"""

LOAD = Script(
    _READING
    + """
local found = {read(ARGV[2])}
if not found[1] then return false end
for i = 3, #ARGV do
  found[i - 1] = redis.call('HGETALL', ARGV[1] .. 'entries:' .. ARGV[i] .. ':' .. ARGV[2])
end
return found
"""
)

# Looks at a bounded part of an index, so that it never holds the server for long. It returns where
# to go on from, or '' at the end, and then each row that matches or is too damaged to tell.
SCAN = Script(
    _READING
    + """
local index, id_offset, wanted = ARGV[1] .. ARGV[2], tonumber(ARGV[3]), {}
local field = ARGV[6] == 'status' and STATUS or SHARD
local earliest, latest = tonumber(ARGV[8]), tonumber(ARGV[9])
local room, most = tonumber(ARGV[10]), 1000
for value in string.gmatch(ARGV[7], '%d+') do wanted[value] = true end

local function matches(row)
  local created = tonumber(row[CREATED])
  return (wanted[row[field]] or not tonumber(row[field]))
    and (not created or created >= earliest and created <= latest) and holds(row, 11, 13)
end

local reply = {''}
for i, member in ipairs(redis.call('ZRANGEBYLEX', index, ARGV[4], ARGV[5], 'LIMIT', 0, most)) do
  local row = read(string.sub(member, id_offset + 1))
  if row and matches(row) then reply[#reply + 1] = row end
  if #reply > room or i == most then
    reply[1] = member
    break
  end
end
return reply
"""
)

# The last members of each group, without the group. They are read at one moment, so a row that
# is moving from one group to another is seen once.
LAST = Script("""
local index, below, least, count, reply = ARGV[1] .. ARGV[2], ARGV[3], ARGV[4], ARGV[5], {}
for i = 6, #ARGV do
  local group = ARGV[i]
  local members = redis.call(
    'ZREVRANGEBYLEX', index, '(' .. group .. below, '[' .. group .. least, 'LIMIT', 0, count)
  for _, member in ipairs(members) do reply[#reply + 1] = string.sub(member, #group + 1) end
end
return reply
""")

ROWS = Script(
    _READING
    + """
local reply = {}
for i = 5, #ARGV do
  local row = read(ARGV[i])
  if row and holds(row, 2, 4) then reply[#reply + 1] = row end
end
return reply
"""
)

# Each group of two indexes, and its size. The work grows with the groups, not their members.
COUNTS = Script("""
local reply = {}
for index, width in pairs({statuses = 1, stalled = 9}) do
  local key, from = ARGV[1] .. index, '-'
  while true do
    local member = redis.call('ZRANGEBYLEX', key, from, '+', 'LIMIT', 0, 1)[1]
    if not member then break end
    local group = string.sub(member, 1, width)
    -- This follows every instant with any id.
    from = '(' .. group .. string.rep(string.char(255), 9)
    reply[#reply + 1] = {group, redis.call('ZLEXCOUNT', key, '[' .. group, from)}
  end
end
return reply
""")

# How many members lie between each pair of bounds, all read at one moment.
BETWEEN = Script("""
local reply = {}
for i = 2, #ARGV, 3 do
  reply[#reply + 1] = redis.call('ZLEXCOUNT', ARGV[1] .. ARGV[i], ARGV[i + 1], ARGV[i + 2])
end
return reply
""")

# Goes back through a bounded part of one status's group. It returns where to go on from, or '' at
# the end, and then each row whose member of `stalled` is not in the given group of ends.
WITHOUT_ENDS = Script(
    _READING
    + """
local group, most, reply = ARGV[4], 1000, {''}
local members = redis.call(
  'ZREVRANGEBYLEX', ARGV[1] .. 'statuses', ARGV[2], ARGV[3], 'LIMIT', 0, most)
for _, member in ipairs(members) do
  local id = string.sub(member, 10)
  local held = redis.pcall('HMGET', ARGV[1] .. 'instance:' .. id, 'stalled')[1]
  if string.sub(held or '', 1, #group) ~= group then reply[#reply + 1] = read(id) end
end
if #members == most then reply[1] = members[most] end
return reply
"""
)

# Each id comes with a fence and a member. A row that has changed since it was read is left alone.
ADD_ENDS = Script("""
local index = ARGV[1] .. 'stalled'
for i = 2, #ARGV, 3 do
  local key = ARGV[1] .. 'instance:' .. ARGV[i]
  local stored = redis.pcall('HMGET', key, 'fence', 'stalled')
  if stored[1] == ARGV[i + 1] then
    redis.call('HSET', key, 'stalled', ARGV[i + 2])
    if stored[2] then redis.call('ZREM', index, stored[2]) end
    redis.call('ZADD', index, 0, ARGV[i + 2])
  end
end
""")

# The prefix is percent-encoded, so none of its characters is a wildcard.
KEYS = Script(
    "return redis.call('SCAN', ARGV[2], 'MATCH', ARGV[1] .. 'instance:*', 'COUNT', ARGV[3])"
)

CLAIMS = Script("return redis.call('HGETALL', ARGV[1] .. 'claims:' .. ARGV[2])")

WRITE_CLAIMS = Script("""
for i = 2, #ARGV, 3 do
  local key, field, value = ARGV[1] .. 'claims:' .. ARGV[i], ARGV[i + 1], ARGV[i + 2]
  if value == '' then redis.call('HDEL', key, field) else redis.call('HSET', key, field, value) end
end
""")
