# Stripe's API.
# Figures come from public documents, and were not measured against the live API.
docs: { url: "https://docs.stripe.com/rate-limits", reviewed: 2026-12-25 }
base_url: https://api.stripe.com
hosts: [files.stripe.com, meter-events.stripe.com, connect.stripe.com]
send_credential: { value: { header: Authorization, scheme: Bearer } }
# An account's keys share one budget in each mode: list them together under `accounts`.
account: { header: Authorization }
retry: { idempotency_header: Idempotency-Key }
routes:
  resource: { match: "/*/{resource}/**" }
  file_reads: { match: "GET /v1/files/**" }
  file_writes: { match: "POST /v1/files/**" }
  meter_events: { match: ["POST /*/billing/meter_events", "POST /*/billing/meter_event_stream"] }
request_id_header: Request-Id
limits:
  # Live mode's. A sandbox's, and each endpoint's, are under `extras`.
  second: { rate: 100, per: 1s, except_routes: [meter_events] }
  files: { rate: 20, per: 1s, by: [account, route], routes: [file_reads, file_writes] }
throttle:
  pause: [account]
  backoff: { first: 500ms }
  rules:
    # The header is unconfirmed. Without it, the account is paused.
    - name: endpoint
      status: 429
      when: { header: Stripe-Rate-Limited-Reason, matches: "endpoint-*" }
      pause: [account, endpoint]
    - name: resource
      status: 429
      when: { header: Stripe-Rate-Limited-Reason, matches: ["endpoint-*", resource-specific] }
      pause: [account, route, resource]
    - { name: global, status: 429, when: { header: Stripe-Rate-Limited-Reason } }
    # Two calls met on one object.
    - { name: lock_timeout, status: 429, when: { json: error.code, matches: lock_timeout }, outcome: ignore }
    - { name: global, status: 400, when: { json: error.code, matches: rate_limit } }
refusals:
  # Stripe's SDKs retry a 429 only if told to, within seconds, and do not read Retry-After.
  - { within: 30s, headers: { Stripe-Should-Retry: true } }
  - { headers: { Stripe-Should-Retry: false } }
# These give way to what your policy has in their place.
extras:
  values:
    # That a key's prefix shows its mode is unconfirmed.
    mode: { header: Authorization, pattern: '\b[a-z]k_(test)_', aliases: { sandbox: test } }
    endpoint: { endpoint: true }
    searches: { endpoint: true, pattern: '^GET /.+/(search)$' }
  limits:
    sandbox: { rate: 25, per: 1s, except_routes: [meter_events], only: { mode: sandbox } }
    endpoint: { rate: 25, per: 1s, by: [account, endpoint], except_routes: [meter_events] }
    search: { rate: 20, per: 1s, only: { searches: search } }
