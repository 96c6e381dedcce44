hosts: [api.notion.com]
limits:
  - calls: 'authorization: Bearer (\w+)'
    fixed: 180
    seconds: 60
    refuses: &limited { headers: { retry-after: "16" }, json: { code: rate_limited } }
overloads:
  - { calls: ["GET /v1/pages/{n} | authorization: Bearer a", "POST /v1/search | authorization: Bearer a"], accepted: 180 }
throttles:
  - { call: GET /v1/pages/1, answer: *limited, pauses: 16, stops: [POST /v1/search], spares: ["GET /v1/users | authorization: Bearer b"] }
  - call: POST /v1/search
    answer: { headers: { retry-after: "16" }, json: { additional_data: { rate_limit_reason: public_api_endpoint_rate_limit } } }
    pauses: 16
    spares: [GET /v1/pages/1]
  - { call: GET /v1/pages/1, answer: { status: 529, headers: { retry-after: "16" } }, pauses: 16 }
