# The gateway reloads this file when it changes.
version: 1

server:
  listen: 0.0.0.0:8080
  admin: 0.0.0.0:8081
  admin_token: ${file:/run/secrets/admin-token}
  admin_read_token: ${file:/run/secrets/read-token}
  secret: ${file:/run/secrets/secret}
  ca: { cert: /var/lib/outpace/ca.pem, key: /var/lib/outpace/ca.key }
  store:
    url: redis://redis:6379
    password: ${file:/run/secrets/redis-password}

callers:
  app:
    password: ${file:/run/secrets/app-password}

providers:
  example:
    base_url: https://api.example.com
    account: { header: Authorization }
    limits:
      second: { rate: 10, per: 1s }
