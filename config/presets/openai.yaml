# OpenAI's API. Not for Azure OpenAI, whose headers have other formats.
# Figures come from public documents, and were not measured against the live API.
docs: { url: "https://developers.openai.com/api/docs/guides/rate-limits", reviewed: 2026-12-25 }
base_url: https://api.openai.com
# A project's keys share one budget: list them together under `accounts`.
account: { header: Authorization }
values:
  model: { json: model, show: true }
routes:
  generate:
    match: ["POST /v1/chat/completions", "POST /v1/completions", "POST /v1/responses", "POST /v1/embeddings"]
    cost:
      tokens:
        # Four bytes to a token is a guess, and far too much for an inline image.
        estimate:
          - { size: true, weight: 0.25 }
          - { json: [max_completion_tokens, max_output_tokens, max_tokens] }
        settle: { json: [usage.total_tokens, response.usage.total_tokens] }
# Amounts depend on the tier and the model. Turn a limit on with { bucket: N, refill: N }.
limits:
  requests:
    per: 1m
    by: [account, model]
    routes: [generate]
    observe: { remaining: x-ratelimit-remaining-requests, reset: x-ratelimit-reset-requests, format: duration }
  tokens:
    per: 1m
    unit: tokens
    by: [account, model]
    routes: [generate]
    observe: { remaining: x-ratelimit-remaining-tokens, reset: x-ratelimit-reset-tokens, format: duration }
throttle:
  pause: [account, model]
  rules:
    - &billing
      name: billing
      status: 429
      when:
        json: error.code
        matches:
          - credit_balance_exhausted
          - organization_spend_limit_exceeded
          - organization_usage_limit_exceeded
          - project_spend_limit_exceeded
          - insufficient_quota   # unconfirmed
      outcome: exhausted
      pause: [account]
    - { <<: *billing, when: { json: error.type, matches: insufficient_quota } }
    # The reset headers tell when the budget is full again, not when the next call may go.
    - { name: rate, status: 429, wait: { header: retry-after-ms, format: milliseconds } }
    - { name: overloaded, status: 503, when: { json: error.code, matches: server_is_overloaded } }
