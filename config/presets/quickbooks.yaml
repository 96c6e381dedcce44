# QuickBooks Online's Accounting API.
# Figures come from public documents, and were not measured against the live API.
docs: { url: "https://developer.intuit.com/app/developer/qbo/docs/learn/limits-and-throttles", reviewed: 2026-12-29 }
base_url: https://quickbooks.api.intuit.com
hosts: [sandbox-quickbooks.api.intuit.com]
send_credential: { value: { header: Authorization, scheme: Bearer } }
# A company, whatever the token. Give a second app a provider of its own.
account: { path: company }
routes:
  company: { match: "/v3/company/{company}/**" }
  query: { match: "POST /v3/company/{company}/query", idempotent: true }
  batch: { match: "POST /v3/company/{company}/batch" }
request_id_header: intuit_tid
limits:
  second: { rate: 10, per: 1s }
  minute: { rate: 500, per: 1m }
  batch: { rate: 40, per: 1m, routes: [batch] }
  # From a notice of 2016.
  parallel: { concurrency: 10 }
throttle:
  pause: [account]
  # Intuit asks for 60 s, and sends no Retry-After. A spent monthly quota cannot be told apart.
  rules:
    - { name: batch, status: 429, routes: [batch], pause: [account, route], wait: 60s }
    - { name: company, status: 429, wait: 60s }
