# Not a policy, but the calls that are planned for one:
#   outpace plan config/examples/demand.yaml --config config/examples/shared-daily-quota.yaml
tasks:
  orders:                    # a steady stream: each run is one call
    provider: crm
    caller: orders
    rate: 200
    per: 1h
    duration: 300ms
  poll: { provider: crm, caller: support, every: 5m }
  export:
    provider: crm
    caller: export
    every: 6h
    after: 1h
    within: 30m
    workers: 4
    duration: 2s
    retries: 2%
    steps:
      - { records: 800, page_size: 100, route: search }
      - { records: 800, batch_size: 50, route: bulk, cost: { points: 50 } }
outage: { after: 6h, duration: 2h }
