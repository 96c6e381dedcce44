hosts: [api.airtable.com]
limits:
  - { calls: '/v0/(app\w+)', sliding: 5, seconds: 1, refuses: &brief { json: { errors: [{ error: RATE_LIMIT_REACHED }] } } }
  - { calls: 'authorization: Bearer (\w+)', sliding: 50, seconds: 1, refuses: *brief }
overloads:
  - { calls: ["GET /v0/appA/Table | authorization: Bearer t{n}", "GET /v0/meta/bases/appA/tables"], accepted: 12 }
  - { calls: ["GET /v0/app{n}/Table | authorization: Bearer a"], accepted: 110 }
throttles:
  - call: "GET /v0/appA/Table | authorization: Bearer a"
    answer: *brief
    pauses: 30
    stops: ["POST /v0/appA/Other | authorization: Bearer b"]
    spares: ["GET /v0/appB/Table | authorization: Bearer a", "GET /v0/meta/bases | authorization: Bearer a"]
  - call: GET /v0/appA/Table
    answer: { json: { errors: [{ error: PUBLIC_API_BILLING_LIMIT_EXCEEDED }] } }
    exhausts: 1800
    spares: [GET /v0/meta/bases/appA/tables]
