hosts: [acme.openai.azure.com, acme.cognitiveservices.azure.com, acme.services.ai.azure.com]
limits:
  # 600 requests a minute, checked each second. Sliding, since a second may begin at any moment.
  - calls: '/deployments/(\w+)'
    sliding: 10
    seconds: 1
  - calls: '/deployments/(\w+)'
    fixed: 600
    seconds: 60
    states: { x-ratelimit-limit-requests: "{amount}", x-ratelimit-remaining-requests: "{left}" }
  - calls: '/deployments/(small)'
    fixed: 12
    seconds: 60
    units_a_call: 1005
    states: { x-ratelimit-limit-tokens: "{amount}", x-ratelimit-remaining-tokens: "{left}", x-ratelimit-reset-tokens: "{reset}" }
overloads:
  - { calls: ['POST /openai/deployments/large/chat/completions | api-key: k{n} | {"max_tokens": 10}'], accepted: 30 }
  - { calls: ['POST /openai/deployments/small/chat/completions | {"max_tokens": 1000}'], accepted: 11 }
throttles:
  - call: 'POST /openai/deployments/large/chat/completions | api-key: a | {}'
    answer: { headers: { retry-after: "20", retry-after-ms: "0" }, json: { error: { code: "429" } } }
    pauses: 20
    stops: ['POST /openai/v1/responses | api-key: b | {"model": "large"}']
    spares: ['POST /openai/deployments/small/embeddings | api-key: a | {}']
  - { call: POST /openai/deployments/large/embeddings, answer: { headers: { retry-after: "86400" } }, pauses: 600 }
