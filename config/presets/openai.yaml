# OpenAI's API. Not for Azure OpenAI, whose headers have other formats.
# Figures come from public documents, and were not measured against the live API.
docs: { url: "https://developers.openai.com/api/docs/guides/rate-limits", reviewed: 2026-12-25 }
base_url: https://api.openai.com
send_credential: { value: { header: Authorization, scheme: Bearer } }
# A project's keys share one budget: list them together under `accounts`.
account: { header: Authorization }
values:
  model: { json: model, show: true }
routes:
  generate:
    match: &generate ["POST /v1/chat/completions", "POST /v1/completions", "POST /v1/responses", "POST /v1/embeddings"]
    cost:
      # What the limiter charges on arrival. It is not known to give any back.
      limiter_tokens:
        estimate:
          max:
            # The prompt. Four bytes to a token, and 800 tokens to an image or a file, are guesses.
            - - &text { text: true, weight: 0.25 }
              - &images { length: ["messages[].content[].image_url", "input[].content[].image_url"], weight: 800 }
              - &files { length: ["messages[].content[].file", "input[].content[].file_data"], weight: 800 }
              - &audio { length: ["messages[].content[].input_audio", "input[].content[].input_audio"], weight: 800 }
            # That it counts the first two fields is unconfirmed.
            - &output { json: [max_completion_tokens, max_output_tokens, max_tokens] }
      # What the call really used, for budgets of your own.
      tokens:
        estimate: [*text, *images, *files, *audio, *output]
        settle: { json: [usage.total_tokens, response.usage.total_tokens] }
# What is billed. `prices` turns it into money.
usage:
  gen_ai_provider: openai
  match: *generate
  model: { json: model }
  input: [usage.prompt_tokens, usage.input_tokens, response.usage.input_tokens]
  cached_input:
    - usage.prompt_tokens_details.cached_tokens
    - usage.input_tokens_details.cached_tokens
    - response.usage.input_tokens_details.cached_tokens
  # These fields are unconfirmed.
  cache_write:
    - usage.prompt_tokens_details.cache_write_tokens
    - usage.input_tokens_details.cache_write_tokens
    - response.usage.input_tokens_details.cache_write_tokens
  input_includes_cache: true
  output: [usage.completion_tokens, usage.output_tokens, response.usage.output_tokens]
  total: [usage.total_tokens, response.usage.total_tokens]
  text:
    - "choices[].delta.content"
    - "choices[].delta.refusal"
    - "choices[].delta.reasoning"
    - "choices[].delta.reasoning_content"
    - "choices[].delta.function_call.arguments"
    - "choices[].delta.tool_calls[].function.arguments"
    - "choices[].message.content"
    - "choices[].text"
    - delta
  estimate:
    input: [*text, *images, *files, *audio]
    output: { json: [max_completion_tokens, max_output_tokens, max_tokens], default: 1000 }
    answers: ["n", best_of]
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
    # It is about that one call, which exceeds a whole limit.
    - &too_large
      name: too_large
      status: 429
      when: { json: error.message, matches: "Request too large*" }
      outcome: ignore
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
    # A stream that began well can end in an error event, which has one of three shapes.
    - <<: *too_large
      status: 200
      when: [&stream { header: Content-Type, matches: "text/event-stream*" }, { json: message, matches: "Request too large*" }]
    - { <<: *too_large, status: 200, when: [*stream, { json: error.message, matches: "Request too large*" }] }
    - { <<: *too_large, status: 200, when: [*stream, { json: response.error.message, matches: "Request too large*" }] }
    - &in_stream
      name: stream
      status: 200
      when: [*stream, { json: code, matches: rate_limit_exceeded }]
      wait:
        - &again { json: message, pattern: 'try again in ([\d.hms]+s)', format: duration }
        - { <<: *again, json: error.message }
        - { <<: *again, json: response.error.message }
    - { <<: *in_stream, when: [*stream, { json: error.code, matches: rate_limit_exceeded }] }
    - { <<: *in_stream, when: [*stream, { json: response.error.code, matches: rate_limit_exceeded }] }
# These give way to what your policy has in their place.
extras:
  # Whether the regions share budgets is unconfirmed. They are counted as one.
  hosts:
    - ae.api.openai.com
    - au.api.openai.com
    - ca.api.openai.com
    - eu.api.openai.com
    - gb.api.openai.com
    - in.api.openai.com
    - jp.api.openai.com
    - kr.api.openai.com
    - sg.api.openai.com
    - us.api.openai.com
