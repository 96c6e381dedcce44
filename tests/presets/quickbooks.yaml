hosts: [quickbooks.api.intuit.com, sandbox-quickbooks.api.intuit.com]
limits:
  - calls: '/company/(\d+)'
    sliding: 10
    seconds: 1
    refuses: &limited { json: { Fault: { Error: [{ Message: "message=ThrottleExceeded; errorCode=003001" }] } } }
  - { calls: '/company/(\d+)', sliding: 500, seconds: 60, refuses: *limited }
  - { calls: '/company/(\d+)', concurrency: 10, refuses: *limited }
  - { calls: '/company/(\d+)/batch', sliding: 40, seconds: 60, refuses: *limited }
overloads:
  - { calls: ["GET /v3/company/1/invoice/{n} | authorization: Bearer t{n}", POST /v3/company/2/batch], accepted: 50 }
throttles:
  - call: "GET /v3/company/1/invoice/5 | authorization: Bearer a"
    answer: *limited
    pauses: 60
    stops: ["POST /v3/company/1/query | authorization: Bearer b"]
    spares: ["GET /v3/company/2/invoice/5 | authorization: Bearer a"]
  - { call: POST /v3/company/1/batch, answer: *limited, pauses: 60, spares: [POST /v3/company/1/query] }
