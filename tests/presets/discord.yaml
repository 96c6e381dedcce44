hosts: [discord.com, discordapp.com]
limits:
  - { calls: 'authorization: Bot (\w+)', sliding: 50, seconds: 1, refuses: &global { headers: { retry-after: "20", x-ratelimit-global: "true" } } }
  # Two routes share this bucket.
  - calls: '/channels/(\d+)/(?:messages|pins)'
    fixed: 5
    seconds: 2
    states:
      x-ratelimit-limit: "{amount}"
      x-ratelimit-remaining: "{left}"
      x-ratelimit-reset-after: "{exact_reset}"
      x-ratelimit-bucket: 9f2c41ab
overloads:
  - { calls: ["POST /api/v10/channels/1/messages | authorization: Bot a", "POST /api/v10/channels/1/pins | authorization: Bot a"], accepted: 11 }
  - { calls: ["POST /api/v10/channels/{n}/messages | authorization: Bot a"], accepted: 110 }
throttles:
  - call: POST /api/v10/channels/1/messages
    answer: { headers: { x-ratelimit-scope: shared, x-ratelimit-reset-after: "1" }, json: { retry_after: 64.57, global: false } }
    pauses: 64.57
    spares: [POST /api/v10/channels/2/messages, GET /api/v10/channels/1/messages]
  - call: "POST /api/v10/channels/1/messages | authorization: Bot a"
    answer: *global
    pauses: 20
    stops: ["GET /api/users/@me | authorization: Bot a"]
    spares: ["GET /api/users/@me | authorization: Bot b"]
  - call: "GET /api/users/@me | authorization: Bot a"
    answer: { headers: { retry-after: "300", content-type: text/html } }
    pauses: 300
    stops: ["GET /api/gateway | authorization: Bot b"]
