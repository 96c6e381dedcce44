# Shopify's Admin API, REST and GraphQL.
# Figures come from public documents, and were not measured against the live API.
docs: { url: "https://shopify.dev/docs/api/admin-rest/usage/rate-limits", reviewed: 2026-12-25 }
hosts: ["*.myshopify.com"]
# With the host: an app in a store.
account: { header: X-Shopify-Access-Token }
routes:
  rest: { match: "/admin/api/**" }
  graphql:
    match: ["POST /admin/api/*/graphql.json", "POST /admin/api/graphql.json"]
    cost:
      # A query's cost is known only from its reply. The estimate is a guess.
      points: { estimate: 50, settle: { json: extensions.cost.actualQueryCost } }
limits:
  # The Standard plan's. Plus has a bucket of 400 and a refill of 20.
  rest:
    bucket: 40
    refill: 2
    per: 1s
    by: [account, host]
    routes: [rest]
    observe: { used: X-Shopify-Shop-Api-Call-Limit }
  # Amounts depend on the plan. To turn it on, give `bucket` and `refill`: each reply has them in
  # extensions.cost.throttleStatus, as maximumAvailable and restoreRate.
  graphql:
    per: 1s
    unit: points
    by: [account, host]
    routes: [graphql]
    refund: [throttled]
    observe: { remaining: { json: extensions.cost.throttleStatus.currentlyAvailable } }
throttle:
  pause: [account, host, route]
  rules:
    # It comes with a 200 (unconfirmed). MAX_COST_EXCEEDED is no throttle: that query can never fit.
    - name: graphql
      routes: [graphql]
      when: { json: "errors[].extensions.code", matches: THROTTLED }
