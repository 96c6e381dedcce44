# Jira Cloud. Amounts depend on the edition and the endpoint, so there are no limits here.
# Figures come from public documents, and were not measured against the live API.
docs: { url: "https://developer.atlassian.com/cloud/jira/platform/rate-limiting/", reviewed: 2026-12-25 }
hosts: ["*.atlassian.net", api.atlassian.com]
account: { header: Authorization }
# A tenant is a host, or a `site` on api.atlassian.com.
routes:
  read: { match: ["GET /rest/*/*/{resource}/**", "GET /ex/jira/{site}/rest/*/*/{resource}/**"] }
  write: { match: ["/rest/*/*/{resource}/**", "/ex/jira/{site}/rest/*/*/{resource}/**"] }
  issue_write:
    match:
      - "POST|PUT|DELETE /rest/api/*/issue/{issue}/**"
      - "POST|PUT|DELETE /ex/jira/{site}/rest/api/*/issue/{issue}/**"
throttle:
  pause: [account, host, site]
  backoff: { first: 2s }
  # The headers and their values are unconfirmed. A 403 is never a throttle.
  rules:
    # The app, on all tenants. Give another app, or API tokens, a provider of their own.
    - &quota
      name: app_quota
      status: 429
      when: { header: RateLimit-Reason, matches: jira-quota-global-based }
      pause: []
      wait: { header: X-RateLimit-Reset, format: rfc3339 }
    - <<: *quota
      name: tenant_quota
      when: { header: RateLimit-Reason, matches: jira-quota-tenant-based }
      pause: [host, site]
    - name: burst
      status: 429
      when: { header: RateLimit-Reason, matches: jira-burst-based }
      pause: [host, site, route, resource]
    - name: issue
      status: 429
      routes: [issue_write]
      when: { header: RateLimit-Reason, matches: jira-per-issue-on-write }
      pause: [host, site, issue]
