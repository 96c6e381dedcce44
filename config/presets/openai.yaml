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
      # What the limiter charges on arrival. It is not known to give any back.
      limiter_tokens:
        estimate:
          max:
            # Four bytes to a token is a guess, and far too much for an inline image.
            - &prompt { size: true, weight: 0.25 }
            # That it counts the first two fields is unconfirmed.
            - &output { json: [max_completion_tokens, max_output_tokens, max_tokens] }
      # What the call really used, for budgets of your own.
      tokens:
        estimate: [*prompt, *output]
        settle: { json: [usage.total_tokens, response.usage.total_tokens] }
# Amounts depend on the tier and the model, and every reply states them.
limits:
  requests:
    bucket: auto
    per: 1m
    by: [account, model]
    routes: [generate]
    observe:
      limit: x-ratelimit-limit-requests
      remaining: x-ratelimit-remaining-requests
      reset: x-ratelimit-reset-requests
      format: duration
  tokens:
    bucket: auto
    per: 1m
    unit: limiter_tokens
    by: [account, model]
    routes: [generate]
    observe:
      limit: x-ratelimit-limit-tokens
      remaining: x-ratelimit-remaining-tokens
      reset: x-ratelimit-reset-tokens
      format: duration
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
