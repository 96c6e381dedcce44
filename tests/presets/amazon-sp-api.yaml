hosts: [sellingpartnerapi-na.amazon.com, sellingpartnerapi-eu.amazon.com, sellingpartnerapi-fe.amazon.com]
limits:
  - calls: '^GET /orders/v0/orders '
    bucket: 20
    refill: 0.0167
    states: { x-amzn-ratelimit-limit: "0.0167" }
    refuses: &spent { json: { errors: [{ code: QuotaExceeded }] } }
  # This seller has less than the published 5 a second.
  - { calls: '^PATCH /listings/', bucket: 5, refill: 3, states: { x-amzn-ratelimit-limit: "3.0" }, refuses: *spent }
  - { calls: '^GET /catalog/[^/]+/items/', bucket: 2, refill: 2, refuses: *spent }
overloads:
  - { calls: ["GET /orders/v0/orders | x-amz-access-token: a"], accepted: 20 }
  - { calls: ["PATCH /listings/2021-08-01/items/S/sku{n}", "GET /catalog/2022-04-01/items/B{n}"], accepted: 14 }
throttles:
  - { call: GET /orders/v0/orders, answer: *spent, pauses: 60, spares: [GET /orders/v0/orders/123-1] }
  - { call: GET /sellers/v1/account, answer: *spent, pauses: 1, spares: [GET /sales/v1/orderMetrics] }
