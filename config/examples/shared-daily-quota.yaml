# yaml-language-server: $schema=../policy.schema.json
#
# 12,000 points a day. Half belongs to `orders` alone. Anyone may spend the other half,
# but `low` calls stop when 1,200 of it is left.
callers:
  orders: { password: "${ORDERS_PASSWORD}", priority: high }
  support: { password: "${SUPPORT_PASSWORD}" }
  export: { password: "${EXPORT_PASSWORD}", priority: low, max_wait: 5m }

providers:
  crm:
    base_url: https://api.crm.example
    routes:
      search: { match: "GET /search/**", cost: { points: 5 } }
      bulk: { match: "POST /bulk", cost: { points: { estimate: { length: records } } } }
    limits:
      daily:
        quota: 12000
        unit: points
        per: day
        timezone: Europe/Madrid
        reserve: { orders: 6000 }
        headroom: { low: 20% }
        observe: { remaining: X-RateLimit-Remaining, reset: X-RateLimit-Reset, format: epoch }
