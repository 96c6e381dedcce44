# Google's APIs. Every API and project has its own quotas, so there are no limits here.
# Figures come from public documents, and were not measured against the live API.
docs: { url: "https://developers.google.com/drive/api/guides/limits", reviewed: 2026-12-25 }
hosts: ["*.googleapis.com"]
send_credential: { value: { header: x-goog-api-key } }
# Access tokens rotate: to keep a budget across them, give an account `callers`.
account: { header: [x-goog-api-key, Authorization], query: key }
routes:
  api: { match: "/{api}/**" }
  model: { match: "/{api}/models/{model}" }
# What Gemini bills. `prices` turns it into money.
usage:
  gen_ai_provider: gcp.gen_ai
  match:
    - "POST /*/models/{model}:generateContent"
    - "POST /*/models/{model}:streamGenerateContent"
    - "POST /*/models/{model}:embedContent"
    - "POST /*/models/{model}:batchEmbedContents"
    - "POST /*/projects/*/locations/*/publishers/google/models/{model}:generateContent"
    - "POST /*/projects/*/locations/*/publishers/google/models/{model}:streamGenerateContent"
    - "POST /*/publishers/google/models/{model}:generateContent"
    - "POST /*/publishers/google/models/{model}:streamGenerateContent"
    - "POST /*/openai/chat/completions"
  model: { path: model, json: model }
  input: [usageMetadata.promptTokenCount, usage.prompt_tokens]
  cached_input: [usageMetadata.cachedContentTokenCount, usage.prompt_tokens_details.cached_tokens]
  other_input: usageMetadata.toolUsePromptTokenCount
  input_includes_cache: true
  output: [usageMetadata.candidatesTokenCount, usage.completion_tokens]
  reasoning: usageMetadata.thoughtsTokenCount
  total: [usageMetadata.totalTokenCount, usage.total_tokens]
  text: ["candidates[].content.parts[].text", "choices[].delta.content", "choices[].delta.tool_calls[].function.arguments"]
  estimate:
    input:
      - { text: true, weight: 0.25 }
      - { length: ["contents[].parts[].inlineData", "contents[].parts[].inline_data"], weight: 1000 }
    output: { json: [generationConfig.maxOutputTokens, generation_config.max_output_tokens, max_tokens], default: 1000 }
    answers: [generationConfig.candidateCount, generation_config.candidate_count, "n"]
  price_prefix: gemini/
throttle:
  pause: [account, host, api, model]
  backoff: { max: 64s }
  # The bodies' shapes are unconfirmed, but for the reasons in `rate`. Some come inside an array.
  rules:
    # First, since a daily quota may come with a short retryDelay or the reason rateLimitExceeded.
    # A quota for reads or for writes stops only those.
    - &daily_part
      name: daily
      status: [403, 429]
      when: { json: "error.details[].metadata.quota_limit", matches: &part ["*Read*PerDay*", "*Write*PerDay*"] }
      outcome: exhausted
      probe: 15m
      pause: &access [account, host, api, model, access]
    - { <<: *daily_part, when: { json: "[].error.details[].metadata.quota_limit", matches: *part } }
    - &daily
      name: daily
      status: [403, 429]
      when: { json: "error.details[].violations[].quotaId", matches: "*PerDay*" }
      outcome: exhausted
      probe: 15m
    - { <<: *daily, when: { json: "[].error.details[].violations[].quotaId", matches: "*PerDay*" } }
    - { <<: *daily, when: { json: "error.details[].metadata.quota_limit", matches: "*PerDay*" } }
    - { <<: *daily, when: { json: "[].error.details[].metadata.quota_limit", matches: "*PerDay*" } }
    # This reason is for one part of an API, such as Calendar's writes or YouTube's search.
    - &quota
      <<: *daily
      when: { json: "error.errors[].reason", matches: quotaExceeded }
      pause: [account, host, api, model, access, resource]
    - { <<: *quota, when: { json: "[].error.errors[].reason", matches: quotaExceeded } }
    - { <<: *daily, when: { json: "error.errors[].reason", matches: &spent [dailyLimitExceeded, quotaExceeded] } }
    - { <<: *daily, when: { json: "[].error.errors[].reason", matches: *spent } }
    # Reads and writes often have quotas apart. Any other 403 is about permissions.
    - &rate
      name: rate
      status: 429
      pause: *access
      wait:
        - { json: "error.details[].retryDelay", format: duration }
        - { json: "[].error.details[].retryDelay", format: duration }
        # Gmail's.
        - { json: error.message, pattern: 'Retry after (\d[\d:.T-]+Z)', format: rfc3339 }
    - &busy
      <<: *rate
      status: 403
      when: { json: "error.errors[].reason", matches: &reasons [rateLimitExceeded, userRateLimitExceeded] }
    - &busy_in_array { <<: *busy, when: { json: "[].error.errors[].reason", matches: *reasons } }
    # The same, for a policy that has its own `throttle.pause`.
    - { <<: *rate, pause: null }
    - { <<: *busy, pause: null }
    - { <<: *busy_in_array, pause: null }
# These give way to what your policy has in their place.
extras:
  values:
    access: { endpoint: true, aliases: { read: ["GET *", "HEAD *"], write: "*" } }
    # What follows the version, as `search` in /youtube/v3/search.
    resource: { endpoint: true, pattern: '/v\d[^/]*/([A-Za-z]+)', show: true }
  routes:
    # These ways of calling a model share its quota.
    model:
      match:
        - "/{api}/models/{model}:generateContent"
        - "/{api}/models/{model}:streamGenerateContent"
        - "/{api}/models/{model}:embedContent"
        - "/{api}/models/{model}:batchEmbedContents"
