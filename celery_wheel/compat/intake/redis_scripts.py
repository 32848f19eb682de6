"""The Lua scripts that move messages between Redis's lists and kombu's record of unacknowledged messages.

kombu keeps `[message, exchange, routing key]` in a hash, and the time of delivery in a sorted set, both under a
delivery tag. Any worker restores an entry that has outlived the visibility timeout. Our entries have that form,
with two choices of our own:

- The tag is new for each delivery. kombu reuses the tag inside the message, which is the same in every queue
  that a topic exchange copied it to. With ours, an entry exists exactly while this delivery owns the message.
- The exchange is the anonymous one and the routing key is the queue, so a restored message reaches no other queue.

In each script KEYS[1] is the hash and KEYS[2] the sorted set. Each begins with a write that frees memory, since
Redis lets a script go on past `maxmemory` only once it has written.
"""

# Pops messages in the order in which successive BRPOPs would. A queue's lists stand together in KEYS, the most
# urgent first. Returns two strings, since redis-py reads each element slowly: JSON that gives each message's list
# (as its position in KEYS) and the offset of its end, and the messages one after another.
FETCH = b"""
local plan = cjson.decode(ARGV[1])
local places, messages, empty, count, bytes = {}, {}, {}, 0, 0
for _, ask in ipairs(plan.asks) do
  local order = ask.queues
  for step = 0, plan.steps - 1 do
    local turn = 1
    while count < ask.up_to and turn <= #order and bytes < plan.bytes do
      local queue = order[turn]
      local list = queue.first_list + step
      local message = not empty[list] and redis.call('RPOP', KEYS[list])
      if message then
        count, bytes = count + 1, bytes + #message
        places[count], messages[count] = {list, bytes}, message
        if plan.records then
          local tag = plan.batch .. ':' .. count .. ':' .. list
          redis.call('HSET', KEYS[1], tag, '[' .. message .. ',"",' .. queue.json .. ']')
          redis.call('ZADD', KEYS[2], ARGV[2], tag)
        end
        if plan.rotates then table.insert(order, table.remove(order, turn)) end
      else
        empty[list], turn = true, turn + 1
      end
    end
  end
end
return {cjson.encode(places), table.concat(messages)}
"""

# Records a message that BRPOP brought. ARGV holds its tag, the time, the message, and its queue as JSON.
RECORD = b"""
redis.call('ZREM', KEYS[2], ARGV[1])
redis.call('HSET', KEYS[1], ARGV[1], '[' .. ARGV[3] .. ',"",' .. ARGV[4] .. ']')
redis.call('ZADD', KEYS[2], ARGV[2], ARGV[1])
"""

# Returns recorded messages to the head of their lists, unchanged. ARGV holds pairs of a tag and the position of a
# list in KEYS. A tag with no entry is passed over, so the script may be repeated.
GIVE_BACK = b"""
for i = 1, #ARGV, 2 do
  local entry = redis.call('HGET', KEYS[1], ARGV[i])
  if entry then
    redis.call('ZREM', KEYS[2], ARGV[i])
    redis.call('RPUSH', KEYS[tonumber(ARGV[i + 1])], string.match(entry, '^%[(.*),"",".*"%]$'))
    redis.call('HDEL', KEYS[1], ARGV[i])
  end
end
"""
