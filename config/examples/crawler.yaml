# yaml-language-server: $schema=../policy.schema.json
#
# A crawler with a limit for each host. Under "*" every host is an account of its own,
# so one site's 429 pauses that site alone.
providers:
  web:
    hosts: ["*"]
    limits:
      polite:
        rate: 2
        per: 1s
        spread: true
        overrides: { docs.example.com: 20 }
        own_budget: true
      parallel: { concurrency: 2, own_budget: true }
    queue: { max_wait: 1m }
