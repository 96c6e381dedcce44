# An Outpace policy. docs/policy.md explains every key.
# Check it with `outpace check FILE`. A running gateway reloads it when it changes.
version: 1

server:
  listen: 127.0.0.1:8080   # point HTTPS_PROXY and HTTP_PROXY here
  admin: 127.0.0.1:8081    # status, metrics and the CA's certificate

# Calls to hosts of no provider pass untouched. `deny` refuses them.
unmatched: pass

providers:
  # Put an API of your own here. Callers reach it through the proxy,
  # or at http://127.0.0.1:8080/example/...
  example:
    base_url: https://api.example.com
    # Each key has a budget of its own. Without this line, all calls share one.
    account: { header: Authorization }
    routes:
      search: { match: "GET /search/**" }
    limits:
      second: { rate: 10, per: 1s }
      parallel: { concurrency: 4 }
      searches: { rate: 30, per: 1m, routes: [search] }
    # A call that cannot go yet waits this long at most, and then gets a 429.
    queue: { max_wait: 10s }

# Before listening on another address, say who may call: http://orders:PASSWORD@gateway:8080
# callers:
#   orders: { password: "${ORDERS_PASSWORD}", priority: high }
