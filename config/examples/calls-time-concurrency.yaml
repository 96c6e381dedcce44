# yaml-language-server: $schema=../policy.schema.json
#
# An account that is limited in calls, execution time and concurrency at once.
# A call goes only when all three have room.
providers:
  erp:
    base_url: https://api.erp.example
    account: { header: Authorization }
    limits:
      calls: { rate: 6000, per: 5m }
      execution: { rate: 1200, unit: seconds, per: 5m }
      parallel: { concurrency: 52 }
    routes:
      # Time is known only afterwards. For slow calls, set some aside beforehand.
      batch: { match: "POST /batch", cost: { seconds: 10 } }
    queue: { max_wait: 30s }
