hosts: [acme.zendesk.com]
limits:
  - calls: '/api/v2/(?:(help_center)/)?'
    fixed: 200
    seconds: 60
    states: { x-rate-limit: "{amount}", x-rate-limit-remaining: "{left}", ratelimit-reset: "{reset}" }
    refuses: &limited { headers: { retry-after: "41" } }
  - { calls: /incremental/, fixed: 10, seconds: 60, refuses: *limited }
  - { calls: '^PUT /api/v2/tickets/(\d+)', fixed: 30, seconds: 600, refuses: *limited }
overloads:
  - { calls: ["GET /api/v2/users/{n} | authorization: Bearer t{n}"], accepted: 195 }
  - { calls: [GET /api/v2/incremental/tickets, PUT /api/v2/tickets/7, PUT /api/v2/tickets/7.json], accepted: 40 }
throttles:
  - call: PUT /api/v2/tickets/7.json
    answer: { headers: { retry-after: "41", x-rate-limit-remaining: "150" } }
    pauses: 41
    stops: [PUT /api/v2/tickets/7]
    spares: [PUT /api/v2/tickets/8, GET /api/v2/users]
  - call: GET /api/v2/users
    answer: { headers: { retry-after: "41", ratelimit-limit: "700", ratelimit-remaining: "0", ratelimit-reset: "41" } }
    pauses: 41
    stops: [GET /api/v2/groups]
    spares: [GET /api/v2/help_center/articles]
