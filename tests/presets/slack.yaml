hosts: [slack.com, hooks.slack.com]
limits:
  - { calls: '/api/(apps.connections.open)', sliding: 1, seconds: 60, refuses: &limited { headers: { retry-after: "30" } } }
  - { calls: '/api/(users.list|search.\w+)', sliding: 20, seconds: 60, refuses: *limited }
  - { calls: '/api/(chat.update|conversations.history)', sliding: 50, seconds: 60, refuses: *limited }
  - { calls: '/api/(views.\w+)', sliding: 100, seconds: 60, refuses: *limited }
  - { calls: 'chat.postMessage.*channel=(\w+)', sliding: 1, seconds: 1, refuses: *limited }
  - { calls: '/services/\w+/\w+/(\w+)', sliding: 1, seconds: 1, refuses: *limited }
overloads:
  - calls: [POST /api/apps.connections.open, POST /api/users.list, POST /api/search.files, POST /api/chat.update, POST /api/conversations.history, POST /api/views.open]
    accepted: 241
  - calls: ["POST /api/chat.postMessage | channel=C1&text=a", "POST /api/chat.postMessage | channel=C2", POST /services/T/B/one]
    accepted: 6
throttles:
  - call: "POST /api/users.info | token=a&user=U1"
    answer: *limited
    pauses: 30
    stops: ["GET /api/users.info | authorization: Bearer a"]
    spares: ["POST /api/users.info | user=U1&token=b"]
  - { call: POST /services/T/B/one, answer: *limited, pauses: 30, spares: [POST /services/T/B/two] }
