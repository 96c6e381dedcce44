# A SaaS company calls a CRM for thousands of customers, each with its own OAuth token.
#
# A worker says which customer a call is for, and holds no token:
#
#   curl -H "Egress-Caller: sync:$SYNC_PASSWORD" -H "Egress-Account: acme" -H "Egress-Plan: pro" \
#     http://127.0.0.1:8080/crm/contacts
callers:
  sync:
    password: ${SYNC_PASSWORD}
    allow:
      crm: { account: ["*"] }
  # A tool that was written for one customer, and only reads.
  acme-reports:
    password: ${REPORTS_PASSWORD}
    allow:
      crm: { account: [acme], match: ["GET /**"] }

providers:
  crm:
    base_url: https://api.crm.example
    account: { header: Egress-Account, show: true, plan: { header: Egress-Plan } }
    # The company's own service keeps the refresh tokens, and hands out access tokens.
    credential:
      url: https://tokens.corp.example/crm/{account}
      headers: { Authorization: "Bearer ${TOKEN_SERVICE_KEY}" }
    defer: true
    limits:
      second: { rate: 10, per: 1s }
      daily: { quota: 1000, per: day }
    plans:
      pro: { second: 25, daily: 50000 }
    accounts:
      # Only a customer that needs something special is listed.
      acme: { plan: pro, was: acme-inc }
