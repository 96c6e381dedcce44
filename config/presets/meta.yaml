# Meta's Graph API, for one app. Give a second app a provider of its own.
# Figures come from public documents, and were not measured against the live API.
docs: { url: "https://developers.facebook.com/docs/graph-api/overview/rate-limiting/", reviewed: 2026-12-29 }
base_url: https://graph.facebook.com
send_credential: { value: { header: Authorization, scheme: Bearer } }
# A user or a Page. The limits below do not go by it, so a new token brings no new budget.
account: { header: Authorization, query: access_token, form: access_token }
values:
  # An ad account, a Page or the like.
  object: { path: object, pattern: '^((?:act_)?\d+)' }
routes:
  object: { match: ["/v*/{object}/**", "/{object}/**"] }
# Replies state no amount, only the percentage that is used. So a call is taken for a part of the smallest
# allowance until its reply comes, and calls stop at 95%. One then goes every 5 minutes to read it again.
cost:
  app_percent: { estimate: 0.5, settle: 0 }
  object_percent: { estimate: 0.33, settle: 0 }
request_id_header: x-fb-trace-id
limits:
  app:
    rate: 95
    per: 1h
    unit: app_percent
    by: []
    # The highest of the calls, the time and the CPU time.
    observe: { used: { header: X-App-Usage, json: "*" } }
  business:
    rate: 95
    per: 1h
    unit: object_percent
    by: [object]
    routes: [object]
    observe: { used: { header: X-Business-Use-Case-Usage, json: "*[].*" } }
throttle:
  pause: [account]
  # Calls that are made while throttled lengthen the block.
  backoff: { first: 1m, max: 15m }
  # The status varies, so only the code tells.
  rules:
    - { name: app, status: 4xx, when: { json: error.code, matches: 4 }, pause: [] }
    - { name: user, status: 4xx, when: { json: error.code, matches: 17 } }
    - { name: page, status: 4xx, when: { json: error.code, matches: [32, 613] }, pause: [account, object] }
    - name: business
      status: 4xx
      when:
        json: error.code
        matches: [80000, 80001, 80002, 80003, 80004, 80005, 80006, 80008, 80009, 80014]
      pause: [object]
      wait: { header: X-Business-Use-Case-Usage, json: "*[].estimated_time_to_regain_access", format: minutes }
