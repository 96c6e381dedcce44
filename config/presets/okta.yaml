# Okta's management and authentication APIs.
# Figures come from public documents, and were not measured against the live API.
docs: { url: "https://developer.okta.com/docs/reference/rl-global-mgmt/", reviewed: 2026-12-29 }
# The last is unconfirmed. Name a custom domain in `hosts`.
hosts: ["*.okta.com", "*.oktapreview.com", "*.okta-emea.com"]
send_credential: { value: { header: Authorization, scheme: SSWS } }
# All of an org's tokens share its buckets.
account: { host: true }
values:
  resource: { path: resource, show: true }
# A bucket is a route and a resource. Where Okta's is wider than that, its count is followed.
routes:
  list: { match: "/api/v1/{resource}" }
  read_one: { match: "GET /api/v1/{resource}/*" }
  write_one: { match: "/api/v1/{resource}/*" }
  inside: { match: "/api/v1/{resource}/*/*/**" }
  oauth: { match: ["/oauth2/v1/{resource}/**", "/oauth2/*/v1/{resource}/**"] }
request_id_header: X-Okta-Request-Id
limits:
  # From 20 to 2,000 by plan and endpoint, which replies state.
  minute:
    rate: auto
    per: 1m
    by: [account, route, resource]
    observe:
      limit: X-Rate-Limit-Limit
      remaining: X-Rate-Limit-Remaining
      reset: X-Rate-Limit-Reset
      format: epoch
      # A limit of 0 is about concurrency.
      when: { header: X-Rate-Limit-Limit, pattern: '^([1-9])' }
  # The free plan's. Others have 75.
  parallel: { concurrency: 35 }
throttle:
  pause: [account, route, resource]
  rules:
    # Its reset is only a guess.
    - { name: parallel, status: 429, when: { header: X-Rate-Limit-Limit, matches: 0 }, pause: [account] }
    - { name: minute, status: 429, wait: { header: X-Rate-Limit-Reset, format: epoch } }
refusals:
  - headers: { X-Rate-Limit-Remaining: 0, X-Rate-Limit-Reset: "{reset}" }
    json: { errorCode: E0000047, errorSummary: "Outpace holds this call back for {wait} s." }
