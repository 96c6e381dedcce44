# HubSpot's API.
# Figures come from public documents, and were not measured against the live API.
docs: { url: "https://developers.hubspot.com/docs/developer-tooling/platform/usage-guidelines", reviewed: 2026-12-25 }
base_url: https://api.hubapi.com
send_credential: { value: { header: Authorization, scheme: Bearer } }
account: { header: Authorization }
routes:
  search: { match: "POST /crm/*/objects/*/search", idempotent: true }
request_id_header: X-HubSpot-Correlation-Id
limits:
  # A private app's on the Free and Starter plans. Others have 110 to 250, which replies state.
  burst:
    rate: auto
    start: 100
    per: 10s
    except_routes: [search]
    observe:
      limit: X-HubSpot-RateLimit-Max
      window: { header: X-HubSpot-RateLimit-Interval-Milliseconds, format: milliseconds }
      remaining: X-HubSpot-RateLimit-Remaining
  # Shared by the account's private apps, and not stated with OAuth. Give the account's `timezone`.
  daily:
    quota: auto
    per: day
    observe: { limit: X-HubSpot-RateLimit-Daily, remaining: X-HubSpot-RateLimit-Daily-Remaining }
  # Its amount is under `extras`.
  search: { per: 1s, routes: [search] }
throttle:
  pause: [account, route]
  rules:
    # The day ends at midnight in the account's own time zone, which no reply gives.
    - name: daily
      status: 429
      when: { json: policyName, matches: DAILY }
      outcome: exhausted
      probe: 10m
      pause: [account]
    - name: burst
      status: 429
      when: { json: policyName, matches: TEN_SECONDLY_ROLLING }
      wait: [{ header: X-HubSpot-RateLimit-Interval-Milliseconds, format: milliseconds }, 10s]
refusals:
  # HubSpot's client retries only this one, after 10 s.
  - { within: 1m, json: { errorType: RATE_LIMIT, policyName: TEN_SECONDLY_ROLLING } }
  - { json: { errorType: RATE_LIMIT, policyName: DAILY } }
# These give way to what your policy has in their place.
extras:
  # Both are unconfirmed.
  routes:
    search: { match: "POST /crm/objects/*/*/search" }
  limits:
    search: { rate: 5 }
