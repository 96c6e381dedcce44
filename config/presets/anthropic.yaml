# Anthropic's API.
# Figures come from public documents, and were not measured against the live API.
docs: { url: "https://platform.claude.com/docs/en/api/rate-limits", reviewed: 2026-12-25 }
base_url: https://api.anthropic.com
send_credential: { value: { header: x-api-key } }
# An organisation's keys share one budget: list them together under `accounts`.
account: { header: [x-api-key, Authorization] }
values:
  # Models of one class share their limits: join those that you use with `aliases`.
  model: { json: model, show: true }
routes:
  messages:
    match: "POST /v1/messages"
    cost:
      input_tokens:
        # Four bytes to a token, and 1,600 tokens to an image or a file, are guesses.
        estimate: &prompt
          - { text: true, weight: 0.25 }
          - { length: "messages[].content[].source", weight: 1600 }
          - { length: "messages[].content[].content[].source", weight: 1600 }
        # Reads from the prompt cache are free on most models.
        settle:
          - { json: [usage.input_tokens, message.usage.input_tokens] }
          - json: [usage.cache_creation_input_tokens, message.usage.cache_creation_input_tokens]
            default: 0
      # Output counts as it is produced, whatever max_tokens says.
      output_tokens: { settle: { json: usage.output_tokens } }
# What is billed. `prices` turns it into money.
usage:
  gen_ai_provider: anthropic
  match: ["POST /v1/messages", "POST /v1/chat/completions"]
  model: { json: model }
  input: [usage.input_tokens, message.usage.input_tokens, usage.prompt_tokens]
  cached_input: [usage.cache_read_input_tokens, message.usage.cache_read_input_tokens]
  cache_write: [usage.cache_creation_input_tokens, message.usage.cache_creation_input_tokens]
  # The first event of a stream states an output too, but only of its first token.
  output: [usage.output_tokens, usage.completion_tokens]
  text: [delta.text, delta.thinking, delta.partial_json, "content[].text", "choices[].delta.content"]
  estimate:
    input: *prompt
    output: { json: max_tokens, default: 1000 }
request_id_header: request-id
# Amounts depend on the tier and the model, and every reply states them.
limits:
  requests:
    bucket: auto
    per: 1m
    by: [account, model]
    routes: [messages]
    observe:
      limit: anthropic-ratelimit-requests-limit
      remaining: anthropic-ratelimit-requests-remaining
      reset: anthropic-ratelimit-requests-reset
      format: rfc3339
  input_tokens:
    bucket: auto
    per: 1m
    unit: input_tokens
    by: [account, model]
    routes: [messages]
    observe:
      limit: anthropic-ratelimit-input-tokens-limit
      remaining: anthropic-ratelimit-input-tokens-remaining
      reset: anthropic-ratelimit-input-tokens-reset
      format: rfc3339
  output_tokens:
    bucket: auto
    per: 1m
    unit: output_tokens
    by: [account, model]
    routes: [messages]
    observe:
      limit: anthropic-ratelimit-output-tokens-limit
      remaining: anthropic-ratelimit-output-tokens-remaining
      reset: anthropic-ratelimit-output-tokens-reset
      format: rfc3339
throttle:
  pause: [account, model]
  rules:
    - &billing
      name: billing
      status: 429
      when: { json: error.details.error_code, matches: enforced_spend_limit_reached }
      outcome: exhausted
      pause: [account]
    # A spend limit that the customer set, or no credit left.
    - <<: *billing
      status: 400
      when:
        json: error.message
        matches: ["You have reached your specified*usage limits*", "Your credit balance is too low*"]
    # The status of a billing error is unconfirmed.
    - { <<: *billing, status: [400, 402, 403], when: { json: error.type, matches: billing_error } }
    - { name: overloaded, status: 529 }
    # A stream that began well can end in an error event.
    - name: stream
      status: 200
      routes: [messages]
      when: { json: error.type, matches: [overloaded_error, rate_limit_error] }
