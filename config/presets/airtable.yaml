# Airtable's API.
# Figures come from public documents, and were not measured against the live API.
docs: { url: "https://support.airtable.com/docs/managing-api-call-limits-in-airtable", reviewed: 2026-12-29 }
base_url: https://api.airtable.com
send_credential: { value: { header: Authorization, scheme: Bearer } }
# All of a user's tokens share one budget: list them together under `accounts`.
account: { header: Authorization }
routes:
  records: { match: "/v0/{base}/**" }
  schema: { match: ["/v0/meta/bases/{base}/**", "/v0/bases/{base}/**"] }
  meta: { match: "/v0/meta/**" }
limits:
  # Whatever the token.
  base: { rate: 5, per: 1s, by: [base], routes: [records, schema] }
  user: { rate: 50, per: 1s }
throttle:
  pause: [account, route]
  # The error's name and place are unconfirmed.
  rules:
    # The workspace's month is spent. Calls about a schema still work, so they must not be the probe.
    - &monthly
      name: monthly
      status: 429
      routes: [records]
      when: { json: "errors[].error", matches: PUBLIC_API_BILLING_LIMIT_EXCEEDED }
      outcome: exhausted
      probe: 30m
      pause: [base, route]
    - { <<: *monthly, when: { json: error.type, matches: PUBLIC_API_BILLING_LIMIT_EXCEEDED } }
    - { <<: *monthly, when: { json: error, matches: PUBLIC_API_BILLING_LIMIT_EXCEEDED } }
    # Airtable refuses every call for 30 s, and sends no Retry-After.
    - { name: base, status: 429, routes: [records, schema], pause: [base], wait: 30s }
    - { name: lockout, status: 429, wait: 30s }
