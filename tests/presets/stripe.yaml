hosts: [api.stripe.com, files.stripe.com]
limits:
  - { calls: sk_live_, sliding: 100, seconds: 1 }
  - { calls: sk_test_, sliding: 25, seconds: 1 }
  - { calls: '^(\w+ /v1/\w+)', sliding: 25, seconds: 1 }
overloads:
  - { calls: ["GET /v1/customers/cus_{n} | authorization: Bearer sk_live_a"], accepted: 55 }
  - { calls: ["GET /v1/customers | authorization: Bearer sk_test_a", "GET /v1/charges | authorization: Bearer sk_test_a"], accepted: 55 }
throttles:
  - call: POST /v1/customers/cus_NffrFeUfNVxHib
    answer: { headers: { stripe-rate-limited-reason: endpoint-rate, retry-after: "20" } }
    pauses: 20
    stops: [POST /v1/customers/cus_2]
    spares: [GET /v1/customers/cus_2, POST /v1/customers]
