# Google's APIs. Every API and project has its own quotas, so there are no limits here.
# Figures come from public documents, and were not measured against the live API.
docs: { url: "https://developers.google.com/drive/api/guides/limits", reviewed: 2026-12-25 }
hosts: ["*.googleapis.com"]
# Access tokens rotate: to keep a budget across them, give an account `callers`.
account: { header: [x-goog-api-key, Authorization], query: key }
routes:
  api: { match: "/{api}/**" }
  model: { match: "/{api}/models/{model}" }
throttle:
  pause: [account, host, api, model]
  backoff: { max: 64s }
  # The bodies' shapes are unconfirmed, but for the reasons in `rate`. Some come inside an array.
  rules:
    # First, since a daily quota may come with a short retryDelay or the reason rateLimitExceeded.
    - &daily
      name: daily
      status: [403, 429]
      when: { json: "error.details[].violations[].quotaId", matches: "*PerDay*" }
      outcome: exhausted
      probe: 15m
    - { <<: *daily, when: { json: "[].error.details[].violations[].quotaId", matches: "*PerDay*" } }
    - { <<: *daily, when: { json: "error.details[].metadata.quota_limit", matches: "*PerDay*" } }
    - { <<: *daily, when: { json: "[].error.details[].metadata.quota_limit", matches: "*PerDay*" } }
    - { <<: *daily, when: { json: "error.errors[].reason", matches: &spent [dailyLimitExceeded, quotaExceeded] } }
    - { <<: *daily, when: { json: "[].error.errors[].reason", matches: *spent } }
    - &rate
      name: rate
      status: 429
      wait:
        - { json: "error.details[].retryDelay", format: duration }
        - { json: "[].error.details[].retryDelay", format: duration }
    # Any other 403 is about permissions.
    - <<: *rate
      status: 403
      when: { json: "error.errors[].reason", matches: &busy [rateLimitExceeded, userRateLimitExceeded] }
    - { <<: *rate, status: 403, when: { json: "[].error.errors[].reason", matches: *busy } }
