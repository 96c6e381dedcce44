server: { listen: "127.0.0.1:8080", allow_from: [10.0.0.0/8], cache_size: 64 MiB, drain: 1m 30s }
providers:
  crm:
    hosts: [api.example, "*.api.example:8443", "[::1]:8000"]
    base_url: https://api.example/v1
    account: { header: [X-Api-Key, Authorization], query: key, path: shop, json: auth.key, jwt: [tid, sub] }
    accounts:
      acme: { keys: [key-1, "user:key-2"], limits: { second: { rate: 25 } } }
    values:
      model: { json: model, query: model, show: true, aliases: { large: ["large-*", xl] } }
      item: { path: id, show: true }
    routes:
      search: { match: "GET /search/**" }
      bulk: { match: ["PUT|DELETE /shops/{shop}/*", "POST /chat.*"], idempotent: true }
      item: { match: "GET /items/{id}.json", cache: { ttl: 30s } }
      chat:
        match: POST /chat
        cost:
          points:
            estimate: [{ size: true, weight: 0.25 }, { json: [max_tokens, "parts[].n"], default: 10 }, { length: input }]
            settle:
              - { json: usage.total, default: 0, weight: { by: model, values: { large: 2 }, default: 0.5 } }
              - { header: X-Cost, member: used, default: 0 }
    limits:
      second: &second { rate: 10, per: 1s, by: [account, model, item], overrides: { "model=large": 5 } }
      burst: { bucket: 40, refill: 2, per: 1s, observe: { used: { header: Limit-Info, member: api-usage } } }
      parallel: { concurrency: 4, by: [caller, route, host] }
      monthly:
        quota: 1_000_000
        unit: points
        per: month
        start_day: 31
        timezone: UTC
        reserve: { orders: 10% }
        headroom: { low: 20% }
        observe: { remaining: X-Remaining, reset: X-Reset, format: epoch, when: { header: X-Kind, matches: "co*e" } }
      points: { rate: 9000, per: 1m, unit: points, observe: { remaining: { json: cost.left }, reset: { json: cost.at }, format: rfc3339 } }
    retry: { attempts: 3, budget: 10%, idempotency_header: Idempotency-Key }
    throttle:
      backoff: { first: 1s, max: 60s }
      rules:
        - { status: 402, outcome: exhausted, probe: 10m }
        - status: [403, 5xx]
          when: { header: X-Remaining, matches: 0 }
          wait: [{ header: X-Reset, format: duration }, { header: X-Reset, format: http_date }, { reset: monthly }]
        - when: { json: "errors[].message", matches: ["*rate*limit*"] }
          wait: [{ json: "errors[0].wait", format: milliseconds }, 60s]
  any:
    hosts: ["*"]
    limits: { second: { <<: *second, by: [account], overrides: null } }
