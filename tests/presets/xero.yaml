hosts: [api.xero.com]
limits:
  - { calls: 'xero-tenant-id: (\w+)', concurrency: 5, refuses: { headers: { x-rate-limit-problem: concurrent } } }
  - calls: 'xero-tenant-id: (\w+)'
    fixed: 60
    seconds: 60
    states: { x-minlimit-remaining: "{left}" }
    refuses: &minute { headers: { x-rate-limit-problem: minute, retry-after: "40" } }
  # A tenant that has little of its day left.
  - { calls: 'xero-tenant-id: (late)', fixed: 20, seconds: 86400, states: { x-daylimit-remaining: "{left}" } }
overloads:
  - { calls: ['GET /api.xro/2.0/Invoices | xero-tenant-id: a | authorization: Bearer jwt{"client_id": "app", "iat": {n}}'], accepted: 58 }
  - { calls: ["GET /api.xro/2.0/Invoices | xero-tenant-id: late"], accepted: 18 }
throttles:
  - call: &a "GET /api.xro/2.0/Invoices | xero-tenant-id: a"
    answer: *minute
    pauses: 40
    spares: [&b "GET /api.xro/2.0/Invoices | xero-tenant-id: b"]
  - { call: *a, answer: { headers: { x-rate-limit-problem: Daily, retry-after: "7200" } }, exhausts: 7200, spares: [*b] }
  - { call: *a, answer: { headers: { x-rate-limit-problem: appminute, retry-after: "40" } }, pauses: 40, stops: [*b] }
