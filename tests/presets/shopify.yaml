hosts: [acme.myshopify.com]
limits:
  # Shopify Plus.
  - { calls: orders, bucket: 400, refill: 20, states: { x-shopify-shop-api-call-limit: "{used}/{amount}" } }
overloads:
  - { calls: [GET /admin/api/2026-10/orders.json], accepted: 410 }
throttles:
  - call: POST /admin/api/2026-10/graphql.json
    answer:
      status: 200
      json:
        errors: [{ extensions: { code: THROTTLED } }]
        extensions:
          cost: { requestedQueryCost: 900, throttleStatus: { maximumAvailable: 1000.0, currentlyAvailable: 100, restoreRate: 50.0 } }
    pauses: 16
    spares: [GET /admin/api/2026-10/orders.json]
