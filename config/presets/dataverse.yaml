# Microsoft Dataverse's Web API.
# Figures come from public documents, and were not measured against the live API.
docs: { url: "https://learn.microsoft.com/en-us/power-apps/developer/data-platform/api-limits", reviewed: 2026-12-25 }
# The other regions are under `extras`.
hosts:
  - "*.crm.dynamics.com"
  - "*.crm2.dynamics.com"
  - "*.crm3.dynamics.com"
  - "*.crm4.dynamics.com"
  - "*.crm5.dynamics.com"
  - "*.crm6.dynamics.com"
  - "*.crm7.dynamics.com"
  - "*.crm8.dynamics.com"
  - "*.crm9.dynamics.com"
  - "*.crm11.dynamics.com"
send_credential: { value: { header: Authorization, scheme: Bearer } }
# Limits are for each user of an environment, whatever the token.
account: { jwt: [oid] }
routes:
  search: { match: "/api/search/**" }
request_id_header: x-ms-service-request-id
# The defaults for one web server; an environment may have several. The x-ms-ratelimit-* headers
# are not followed, since Microsoft says that they are for debugging.
limits:
  requests: { rate: 6000, per: 5m, by: [account, host], except_routes: [search] }
  execution: { rate: 1200, per: 5m, unit: seconds, by: [account, host], except_routes: [search] }
  parallel: { concurrency: 52, by: [account, host], except_routes: [search] }
  search: { rate: 1, per: 1s, by: [account, host], routes: [search] }
throttle:
  pause: [account, host]
  backoff: { first: 2s }
  rules:
    - { name: search, status: 429, routes: [search], pause: [account, host, route] }
# These give way to what your policy has in their place.
extras:
  hosts:
    - "*.crm12.dynamics.com"
    - "*.crm14.dynamics.com"
    - "*.crm15.dynamics.com"
    - "*.crm16.dynamics.com"
    - "*.crm17.dynamics.com"
    - "*.crm19.dynamics.com"
    - "*.crm20.dynamics.com"
    - "*.crm21.dynamics.com"
    - "*.crm22.dynamics.com"
    - "*.crm.microsoftdynamics.us"
    - "*.crm.microsoftdynamics.de"
    - "*.crm.dynamics.cn"
    - "*.crm.appsplatform.us"   # unconfirmed
