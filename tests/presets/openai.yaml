hosts: [api.openai.com, eu.api.openai.com, us.api.openai.com, jp.api.openai.com]
limits:
  - calls: '"model":"(\w+)"'
    bucket: 30
    refill: 0.5
    units_a_call: 1000
    states: { x-ratelimit-limit-tokens: "{amount}", x-ratelimit-remaining-tokens: "{left}", x-ratelimit-reset-tokens: "{exact_reset}s" }
overloads:
  - { calls: ['POST /v1/responses | {"model": "large", "max_output_tokens": 1000}'], accepted: 28 }
throttles:
  - call: 'POST /v1/responses | {"model": "large", "max_output_tokens": 40000}'
    answer:
      headers: { x-ratelimit-limit-tokens: "30000", x-ratelimit-remaining-tokens: "30000", x-ratelimit-reset-tokens: 0s }
      json: { error: { code: rate_limit_exceeded, type: tokens, message: "Request too large for large: Limit 30000, Requested 40000." } }
  - call: &large 'POST /v1/responses | {"model": "large"}'
    answer: { event: { type: error, code: rate_limit_exceeded, message: Please try again in 20.5s. Visit us. } }
    pauses: 20.5
    spares: ['POST /v1/responses | {"model": "small"}']
  - { call: *large, answer: { event: { error: { code: rate_limit_exceeded } } }, pauses: 1 }
  - { call: *large, answer: { event: { response: { error: { code: rate_limit_exceeded, message: Please try again in 1m2s. } } } }, pauses: 62 }
  - { call: *large, answer: { event: { error: { code: rate_limit_exceeded, message: Request too large for large } } } }
  - { call: *large, answer: { event: { response: { error: { code: server_error } } } } }
