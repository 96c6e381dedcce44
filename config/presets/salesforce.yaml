# Salesforce's REST API.
# Figures come from public documents, and were not measured against the live API.
docs: { url: "https://developer.salesforce.com/docs/platform/salesforce-app-limits-cheatsheet/guide/salesforce-app-limits-platform-api.html", reviewed: 2026-12-25 }
hosts: ["*.my.salesforce.com"]
send_credential: { value: { header: Authorization, scheme: Bearer } }
# The whole org shares one allocation, whatever the token.
account: { host: true }
# No limit on concurrency: Salesforce's counts only calls that last 20 s or more.
limits:
  # The total in Sforce-Limit-Info, which depends on the org's licences.
  daily:
    rate: auto
    per: 1d
    observe: { used: { header: Sforce-Limit-Info, member: api-usage } }
throttle:
  pause: [account]
  # The status and the messages are unconfirmed. Any other 403 is about permissions.
  rules:
    # The 24 hours roll, so room comes back little by little.
    - name: daily
      status: 403
      when:
        - &exceeded { json: "[].errorCode", matches: REQUEST_LIMIT_EXCEEDED }
        - { json: "[].message", matches: "*TotalRequests*" }
      outcome: exhausted
      probe: 5m
    - { name: concurrent, status: 403, when: *exceeded, wait: 5s }
