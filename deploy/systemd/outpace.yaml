# The policy of outpace.service, which reloads it when it changes.
# Check it with `outpace check FILE`. The manual's docs/reference explains every setting.
version: 1

server:
  listen: 127.0.0.1:8080
  admin: 127.0.0.1:8081
  state_dir: /var/lib/outpace   # the only place where the service may keep state
  # Without a token, any user of this machine can pause a provider.
  # Set the variable in /etc/outpace/environment, and restart.
  # admin_token: ${OUTPACE_ADMIN_TOKEN}

providers:
  example:
    base_url: https://api.example.com
    account: { header: Authorization }
    limits:
      second: { rate: 10, per: 1s }
