# An Outpace policy. docs/reference explains every setting.
# Check it with `outpace check FILE`. A running gateway reloads it when it changes.
version: 1

server:
  listen: 127.0.0.1:8080   # point HTTPS_PROXY and HTTP_PROXY here
  admin: 127.0.0.1:8081    # status, metrics and the CA's certificate

# `watch` counts and learns, but holds no call back.
mode: enforce

# Calls to hosts of no provider pass untouched. `deny` refuses them.
# `outpace suggest` lists the busiest of those hosts, each with a line to add below.
unmatched: pass

providers:
  # Put an API of your own here. Callers reach it through the proxy,
  # or at http://127.0.0.1:8080/example/...
  example:
    base_url: https://api.example.com
    # Each key has a budget of its own. Without this line, all calls share one.
    account: { header: Authorization }
    # Follow the limits that replies state, and infer the others from throttles.
    learn: true
    # Limits that you know apply as well.
    # limits:
    #   second: { rate: 10, per: 1s }

  # This finds the limits of every other host. The gateway then reads all HTTPS calls, so a
  # client that pins a certificate, sends one or does not trust the gateway's CA will fail.
  # others: { hosts: "*", learn: true, cache: false }

# Before listening on another address, say who may call: http://orders:PASSWORD@gateway:8080
# callers:
#   orders: { password: "${ORDERS_PASSWORD}", priority: high }
