# Azure OpenAI.
# Figures come from public documents, and were not measured against the live API.
docs: { url: "https://learn.microsoft.com/azure/ai-foundry/openai/how-to/quota", reviewed: 2026-12-29 }
# The last two are unconfirmed, and serve other products too.
hosts: ["*.openai.azure.com", "*.cognitiveservices.azure.com", "*.services.ai.azure.com"]
send_credential: { value: { header: api-key } }
# A resource's limits are the same for all its keys and tokens.
account: { host: true }
values:
  # Under /openai/v1, the body names it (unconfirmed).
  deployment: { path: deployment, json: model, show: true }
routes:
  generate:
    match: &generate
      - "POST /openai/deployments/{deployment}/**"
      - "POST /openai/v1/chat/completions"
      - "POST /openai/v1/completions"
      - "POST /openai/v1/embeddings"
      - "POST /openai/v1/responses"
      - "POST /openai/responses"
    cost:
      # What the limiter charges on arrival. It is not known to give any back.
      limiter_tokens:
        estimate: &guess
          # Four bytes to a token, and 800 tokens to an image or a file, are guesses.
          - &text { text: true, weight: 0.25 }
          - &images { length: ["messages[].content[].image_url", "input[].content[].image_url"], weight: 800 }
          - &files { length: ["messages[].content[].file", "input[].content[].file_data"], weight: 800 }
          - { json: [max_completion_tokens, max_output_tokens, max_tokens] }
      # What the call really used, for budgets of your own.
      tokens:
        estimate: *guess
        settle: { json: [usage.total_tokens, response.usage.total_tokens] }
# What is billed. `prices` turns it into money.
usage:
  gen_ai_provider: azure.ai.openai
  match: *generate
  model: { path: deployment, json: model }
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
    input: [*text, *images, *files]
    output: { json: [max_completion_tokens, max_output_tokens, max_tokens], default: 1000 }
    answers: ["n", best_of]
  price_prefix: azure/
request_id_header: [apim-request-id, X-Request-Id]
# You set each deployment's amounts, and replies state them.
limits:
  requests:
    rate: auto
    per: 1m
    # 600 a minute may be enforced as 10 a second.
    spread: true
    by: [account, deployment]
    routes: [generate]
    observe:
      limit: x-ratelimit-limit-requests
      window: x-ratelimit-renewalperiod-requests
      remaining: x-ratelimit-remaining-requests
      reset: x-ratelimit-reset-requests
  # Even spacing is not enough: one late call would put 11 into a second that allows 10.
  second:
    rate: auto
    per: 1s
    by: [account, deployment]
    routes: [generate]
    observe: { limit: x-ratelimit-limit-requests, window: x-ratelimit-renewalperiod-requests, part_of: 1m }
  tokens:
    rate: auto
    per: 1m
    unit: limiter_tokens
    by: [account, deployment]
    routes: [generate]
    observe:
      limit: x-ratelimit-limit-tokens
      window: x-ratelimit-renewalperiod-tokens
      remaining: x-ratelimit-remaining-tokens
      reset: x-ratelimit-reset-tokens
throttle:
  pause: [account, deployment]
  rules:
    # Waits of a day are reported, though no daily quota is documented.
    - { name: rate, status: 429, wait: { header: retry-after-ms, format: milliseconds }, max_pause: 10m }
    - name: stream
      status: 200
      when:
        - &stream { header: Content-Type, matches: "text/event-stream*" }
        - { json: error.code, matches: &limited [rate_limit_exceeded, too_many_requests] }
    - { name: stream, status: 200, when: [*stream, { json: code, matches: *limited }] }
    - { name: stream, status: 200, when: [*stream, { json: response.error.code, matches: *limited }] }
