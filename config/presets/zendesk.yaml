# Zendesk's Support and Help Center APIs.
# Figures come from public documents, and were not measured against the live API.
docs: { url: "https://developer.zendesk.com/api-reference/introduction/rate-limits/", reviewed: 2026-12-29 }
hosts: ["*.zendesk.com"]
send_credential: { value: { header: Authorization, scheme: Basic } }
# All of an account's tokens share its limits.
account: { host: true }
values:
  endpoint: { endpoint: true }
  record: { path: record, pattern: '^([^.]+)' }   # without `.json`
routes:
  help_center: { match: ["/api/v2/help_center/**", "/api/v2/community/**"] }
  incremental: { match: "GET /api/v2/incremental/**" }
  search_export: { match: ["GET /api/v2/search/export", "GET /api/v2/search/export.json"] }
  ticket_list: { match: ["GET /api/v2/tickets", "GET /api/v2/tickets.json"] }
  ticket_update: { match: "PUT|PATCH /api/v2/tickets/{record}" }
  user_update: { match: "PUT|PATCH /api/v2/users/{record}" }
  # These are not about one record.
  bulk:
    match:
      - "PUT /api/v2/tickets/update_many"
      - "PUT /api/v2/tickets/update_many.json"
      - "PUT /api/v2/users/update_many"
      - "PUT /api/v2/users/update_many.json"
request_id_header: [X-Zendesk-Request-Id, X-Request-Id]
limits:
  # From 10 to 2,500 by plan, which replies state.
  minute: &minute
    rate: auto
    per: 1m
    except_routes: [help_center]
    observe:
      limit: { header: [X-Rate-Limit, RateLimit-Limit] }
      remaining: &left { header: [X-Rate-Limit-Remaining, RateLimit-Remaining] }
      reset: RateLimit-Reset
  help_center: { <<: *minute, except_routes: [], routes: [help_center] }
  ticket_list:
    rate: auto
    per: 1m
    routes: [ticket_list]
    observe:
      limit: { header: zendesk-ratelimit-tickets-index, member: total }
      remaining: { header: zendesk-ratelimit-tickets-index, member: remaining }
      reset: { header: zendesk-ratelimit-tickets-index, member: resets }
  # With the High Volume add-on, 30 and 300.
  incremental: { rate: 10, per: 1m, routes: [incremental] }
  ticket_updates: { rate: 100, per: 1m, routes: [ticket_update] }
  search_export: { rate: 100, per: 1m, routes: [search_export] }
  # Zendesk counts this one for each agent, whom a call does not name.
  one_ticket: { rate: 30, per: 10m, by: [account, record], routes: [ticket_update] }
  one_user: { rate: 5, per: 1m, by: [account, record], routes: [user_update] }
throttle:
  # A 429 while calls remain comes from one endpoint's own limit.
  pause: [account, endpoint, record]
  rules:
    - &spent
      name: help_center
      status: 429
      routes: [help_center]
      when: { <<: *left, matches: 0 }
      pause: [account, route]
      wait: { header: RateLimit-Reset }
    # Help Center has a budget of its own, so the account is not paused. The limit `minute` follows the count of 0.
    - { <<: *spent, name: minute, routes: null }
