# Notion's API.
# Figures come from public documents, and were not measured against the live API.
docs: { url: "https://developers.notion.com/reference/request-limits", reviewed: 2026-12-29 }
base_url: https://api.notion.com
send_credential: { value: { header: Authorization, scheme: Bearer } }
# A connection. No part of a call names it but the token.
account: { header: Authorization }
values:
  endpoint: { endpoint: true }
routes:
  query:
    match: ["POST /v1/search", "POST /v1/databases/*/query", "POST /v1/data_sources/*/query"]
    idempotent: true
request_id_header: x-notion-request-id
limits:
  # Business and Enterprise have 600. Both figures are unconfirmed. A workspace has a further limit, with no figure.
  minute: { rate: 180, per: 1m }
throttle:
  pause: [account]
  rules:
    # The reason's name is unconfirmed.
    - name: endpoint
      status: 429
      when: { json: additional_data.rate_limit_reason, matches: public_api_endpoint_rate_limit }
      pause: [account, endpoint]
    - { name: overloaded, status: 529 }
refusals:
  - json: { object: error, code: rate_limited }
