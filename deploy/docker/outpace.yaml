# The image's policy. Mount a folder with your own outpace.yaml at /etc/outpace.
version: 1

server:
  listen: 0.0.0.0:8080
  admin: 0.0.0.0:8081
  admin_token: ${OUTPACE_ADMIN_TOKEN}
  state_dir: /var/lib/outpace

# Passwords, not allow_from: behind a published port, anyone may seem to be on the private network.
callers:
  app: { password: "${APP_PASSWORD}" }

providers:
  example:
    base_url: https://api.example.com
    account: { header: Authorization }
    limits:
      second: { rate: 10, per: 1s }
