# Shopify's Admin API, REST and GraphQL.
# Figures come from public documents, and were not measured against the live API.
docs: { url: "https://shopify.dev/docs/api/admin-rest/usage/rate-limits", reviewed: 2026-12-25 }
hosts: ["*.myshopify.com"]
send_credential:
  value: { header: X-Shopify-Access-Token }
  token: { header: X-Shopify-Access-Token }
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
  # It starts with the Standard plan's figures.
  rest:
    bucket: auto
    start: 40
    refill: 2
    per: 1s
    by: [account, host]
    routes: [rest]
    observe:
      used: X-Shopify-Shop-Api-Call-Limit
      limit: &size { header: X-Shopify-Shop-Api-Call-Limit, pattern: '/(.+)' }
      # No reply states it. It is a twentieth of the size on the two plans whose figures are published.
      refill: { <<: *size, weight: 0.05 }
  graphql:
    bucket: auto
    per: 1s
    unit: points
    by: [account, host]
    routes: [graphql]
    refund: [throttled]
    observe:
      limit: { json: extensions.cost.throttleStatus.maximumAvailable }
      refill: { json: extensions.cost.throttleStatus.restoreRate }
      remaining: { json: extensions.cost.throttleStatus.currentlyAvailable }
throttle:
  pause: [account, host, route]
  rules:
    # It comes with a 200 (unconfirmed). MAX_COST_EXCEEDED is no throttle: that query can never fit.
    - name: graphql
      routes: [graphql]
      when: { json: "errors[].extensions.code", matches: THROTTLED }
      wait:
        json: extensions.cost.requestedQueryCost
        left: { json: extensions.cost.throttleStatus.currentlyAvailable }
        refill: { json: extensions.cost.throttleStatus.restoreRate }
