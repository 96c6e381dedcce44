# What Redis holds after the scenario in gateway/src/store/tests/format.rs: MessagePack values decoded,
# and each member of a sorted set after its score. This file never changes.
outpace:1:{*}:nodes:
- edition
- node
- secret
- seen
- since
outpace:1:{api}:gate:account=a:
  idle_at: 9000000000000000
  pause:
    held: false
    replies: 1
    since: 1799146800000000
    exhausted: false
    until: 1799147400000000
    doublings: 0
  operator:
    until: 9000000000000000
    reason: migration
    since: 1799146800000000
outpace:1:{api}:gates:
- 9000000000000000 account=a
outpace:1:{api}:meter:bucket:account=a:
  log:
    usage: []
    first: 1799146810100000
    key: outpace:1:{api}:meter:bucket:account=a log
    last: 1799146810100000
  holders: []
  scope: account=a
  next_turn: 0
  deficit:
    at: 1799146800000000
    lanes:
      0: 1000000
  limit:
    per: 1000000
    capacity: 5000000
    window: 5000000
    enforce: true
    shared: 5000000
    observed: false
    name: bucket
    refill: 1000000
    reserves: []
    kind: bucket
    shape: -1
    spread: false
  kept: 1799150411100000
  key: outpace:1:{api}:meter:bucket:account=a
  untold: 1000000
outpace:1:{api}:meter:day:account=a:
  log:
    usage:
      0: 1000000
    first: 1799190000000000
    key: outpace:1:{api}:meter:day:account=a log
    last: 1799190000000000
  holders: []
  scope: account=a
  next_turn: 0
  deficit:
    at: 1799146800000000
    lanes: []
  limit:
    shared: 8000000
    calendar:
    - day
    - 0
    - Europe/Madrid
    capacity: 10000000
    window: 86400000000
    enforce: true
    observed: false
    name: day
    slack: 0
    reserves:
    - - 471239387
      - 2000000
    kind: quota
    shape: -186292401
    spread: false
  kept: 1799193600000000
  told_at: 1799146800000000
  key: outpace:1:{api}:meter:day:account=a
  untold: 0
outpace:1:{api}:meter:day:account=a log:
- 1799190000000000 \x00\x00\x00\x00\x00\x00\x00\x00A.\x84\x80\x00\x00\x00\x001799190000000000
outpace:1:{api}:meter:minute:account=a:
  log:
    usage:
      0: 1000000
    first: 1799146860000000
    key: outpace:1:{api}:meter:minute:account=a log
    last: 1799146870100000
  holders: []
  scope: account=a
  next_turn: 0
  told_seen: 7000000
  deficit:
    at: 1799146800000000
    lanes: []
  limit:
    shared: 10000000
    capacity: 10000000
    window: 60000000
    enforce: true
    observed: true
    name: minute
    slack: 0
    reserves: []
    kind: rate
    shape: 60000000
    spread: false
  kept: 1799150470100000
  told_at: 1799146800000001
  watch:
    seen:
      dated: 1799146800000000
      remaining: 7000000
      resets_at: 1799146830000000
      until: 1799146830000000
      received: 1799146800000000
    flying:
      usage: []
      first: 1799146860000000
      key: outpace:1:{api}:meter:minute:account=a flying
      last: 1799146860000000
  key: outpace:1:{api}:meter:minute:account=a
  untold: 0
outpace:1:{api}:meter:minute:account=a log:
- 1799146860000000 \x00\x00\x00\x00\x00\x00\x00\x00A.\x84\x80\x00\x00\x00\x001799146859961354
outpace:1:{api}:meter:slots:account=a:
  log:
    usage:
      0: 1000000
    first: 2114506800000000
    key: outpace:1:{api}:meter:slots:account=a log
    last: 2114506800000000
  holders:
    NODE: 1000000
  scope: account=a
  next_turn: 0
  key: outpace:1:{api}:meter:slots:account=a
  wanted_until: 2114506800000000
  deficit:
    at: 1799146800000000
    lanes: []
  limit:
    shared: 1000000
    capacity: 1000000
    window: 0
    enforce: true
    observed: false
    name: slots
    slack: 0
    reserves: []
    kind: concurrency
    shape: -2
    spread: false
  kept: 2114510400000000
  told_at: 1799146800000001
  places:
    NODE:
      headroom: 0
      cost: 1000000
      lane: 0
      lapses: 1799146801250000
      since: 1799146800000000
  untold: 0
outpace:1:{api}:meter:slots:account=a log:
- 2114506800000000 \x00\x00\x00\x00\x00\x00\x00\x00A.\x84\x80\x00\x00\x00\x00NODE0
outpace:1:{api}:notice:day:account=a:
  holders: []
  scope: account=a
  at: 1799146800000000
  idle_at: 1799190003000000
  limit:
    shared: 8000000
    calendar:
    - day
    - 0
    - Europe/Madrid
    capacity: 10000000
    window: 86400000000
    enforce: true
    observed: false
    name: day
    slack: 0
    reserves:
    - - 471239387
      - 2000000
    kind: quota
    shape: -186292401
    spread: false
  ends: 1799190000000000
  used:
  - - 0
    - 1000000
  spent: 1000000
outpace:1:{api}:notice:minute:account=a:
  holders: []
  scope: account=a
  at: 1799146800000001
  observed:
  - 7000000
  - 1799146830000000
  limit:
    shared: 10000000
    capacity: 10000000
    window: 60000000
    enforce: true
    observed: true
    name: minute
    slack: 0
    reserves: []
    kind: rate
    shape: 60000000
    spread: false
  ends: 1799146870100000
  used:
  - - 0
    - 1000000
  idle_at: 1799146873100000
  spent: 0
  previous: 1799146800000000
outpace:1:{api}:notice:slots:account=a:
  holders:
  - - NODE
    - 1000000
  scope: account=a
  at: 1799146800000001
  idle_at: 2114506803000000
  limit:
    shared: 1000000
    capacity: 1000000
    window: 0
    enforce: true
    observed: false
    name: slots
    slack: 0
    reserves: []
    kind: concurrency
    shape: -2
    spread: false
  ends: 2114506800000000
  used:
  - - 0
    - 1000000
  spent: 2000000
  previous: 1799146800000000
outpace:1:{api}:notices:
- 1799150473100000 minute:account=a
- 1799193603000000 day:account=a
- 2114510403000000 slots:account=a
outpace:1:{api}:scopes:bucket:
- 1799150411100000 account=a
outpace:1:{api}:scopes:day:
- 1799193600000000 account=a
outpace:1:{api}:scopes:minute:
- 1799150470100000 account=a
outpace:1:{api}:scopes:slots:
- 2114510400000000 account=a
