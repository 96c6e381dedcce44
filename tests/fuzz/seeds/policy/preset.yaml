callers:
  orders: { password: "pa$$word", priority: high, group: shop, max_wait: 5m }
providers:
  github: { preset: github, hosts: [api.example] }
