# Xero's APIs.
# Figures come from public documents, and were not measured against the live API.
docs: { url: "https://developer.xero.com/documentation/guides/oauth2/limits/", reviewed: 2026-12-29 }
base_url: https://api.xero.com
send_credential: { value: { header: Authorization, scheme: Bearer } }
# Tokens last 30 minutes, so calls are counted by their tenant and their app.
account: { header: Xero-Tenant-Id }
values:
  app: { jwt: [client_id] }   # the claim is unconfirmed
request_id_header: Xero-Correlation-Id
limits:
  parallel: { concurrency: 5, by: [account, app] }
  minute: { rate: 60, per: 1m, by: [account, app], observe: { remaining: X-MinLimit-Remaining } }
  # The Starter tier has 1,000 (unconfirmed), which the count shows. Each tenant's day ends at its own hour.
  day: { rate: 5000, per: 1d, by: [account, app], observe: { remaining: X-DayLimit-Remaining } }
  app_minute: { rate: 10000, per: 1m, by: [app], observe: { remaining: X-AppMinLimit-Remaining } }
throttle:
  pause: [account, app]
  # The header's values are unconfirmed.
  rules:
    - { name: day, status: 429, when: { header: X-Rate-Limit-Problem, matches: "da*" }, outcome: exhausted }
    - { name: app_minute, status: 429, when: { header: X-Rate-Limit-Problem, matches: "app*" }, pause: [app] }
