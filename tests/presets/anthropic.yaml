hosts: [api.anthropic.com]
limits:
  - calls: '"model":"(\w+)"'
    bucket: 50
    refill: 0.8334
    states: { anthropic-ratelimit-requests-limit: "{amount}", anthropic-ratelimit-requests-remaining: "{left}" }
overloads:
  - { calls: ['POST /v1/messages | {"model": "large"}'], accepted: 48 }
throttles:
  - call: 'POST /v1/messages | x-api-key: a | {"model": "large"}'
    answer: { status: 400, json: { error: { type: invalid_request_error, message: Your credit balance is too low to access the API. } } }
    exhausts: 300
    stops: ['POST /v1/messages | x-api-key: a | {"model": "small"}']
    spares: ['POST /v1/messages | x-api-key: b | {"model": "large"}']
