# Discord's API.
# Figures come from public documents, and were not measured against the live API.
docs: { url: "https://discord.com/developers/docs/topics/rate-limits", reviewed: 2026-12-29 }
base_url: https://discord.com
hosts: [discordapp.com]
send_credential: { value: { header: Authorization, scheme: Bot } }
# A bot's token does not rotate. Calls without one, such as webhooks', are counted by IP address.
account: { header: Authorization }
values:
  endpoint: { endpoint: true }
routes:
  # Each channel, guild and webhook has buckets of its own.
  resource:
    match:
      - "/api/channels/{resource}/**"
      - "/api/guilds/{resource}/**"
      - "/api/webhooks/{resource}/**"
      - "/api/v*/channels/{resource}/**"
      - "/api/v*/guilds/{resource}/**"
      - "/api/v*/webhooks/{resource}/**"
  interaction: { match: ["/api/interactions/**", "/api/v*/interactions/**"] }
limits:
  global: { rate: 50, per: 1s, except_routes: [interaction] }
  # Discord publishes no amounts for routes. Each reply names its bucket and states it.
  bucket:
    rate: auto
    per: 1s
    by: [account, resource]
    except_routes: [interaction]
    observe:
      limit: X-RateLimit-Limit
      remaining: X-RateLimit-Remaining
      reset: X-RateLimit-Reset-After
      pool: X-RateLimit-Bucket
throttle:
  pause: [account, resource, endpoint]
  rules:
    - &global
      name: global
      status: 429
      when: { header: X-RateLimit-Global, matches: true }
      pause: [account]
      wait: &stated [{ json: retry_after }, { header: X-RateLimit-Reset-After }]
    - { <<: *global, when: { json: global, matches: true } }
    # Cloudflare blocks the IP address after 10,000 refused calls in 10 minutes.
    - name: ban
      status: 429
      when: [{ header: Content-Type, matches: "text/html*" }, { header: Retry-After }]
      pause: []
    # Old versions of the API gave Retry-After in milliseconds.
    - { name: bucket, status: 429, wait: *stated, max_pause: 1h }
refusals:
  - headers: { X-RateLimit-Remaining: 0, X-RateLimit-Reset-After: "{wait}" }
    json: { retry_after: "{wait}", global: false }
