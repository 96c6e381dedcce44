# Jira Cloud. Amounts depend on the edition and the endpoint, and replies state them.
# Figures come from public documents, and were not measured against the live API.
docs: { url: "https://developer.atlassian.com/cloud/jira/platform/rate-limiting/", reviewed: 2026-12-25 }
hosts: ["*.atlassian.net", api.atlassian.com]
send_credential: { value: { header: Authorization, scheme: Basic } }
account: { header: Authorization }
# A tenant is a host, or a `site` on api.atlassian.com.
routes:
  read: { match: ["GET /rest/*/*/{resource}/**", "GET /ex/jira/{site}/rest/*/*/{resource}/**"] }
  write: { match: ["/rest/*/*/{resource}/**", "/ex/jira/{site}/rest/*/*/{resource}/**"] }
  issue_write:
    match:
      - "POST|PUT|DELETE /rest/api/*/issue/{issue}/**"
      - "POST|PUT|DELETE /ex/jira/{site}/rest/api/*/issue/{issue}/**"
request_id_header: X-AREQUESTID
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
# These give way to what your policy has in their place.
extras:
  # That ordinary replies carry these headers is unconfirmed. Until one does, a limit stays open.
  limits:
    stated_burst:
      bucket: auto
      per: 1s
      by: [host, site, route, resource]
      routes: [read, write, issue_write]
      observe:
        # That this is the bucket's size is unconfirmed. The policy's `q` is only its refill.
        limit: X-RateLimit-Limit
        refill: { header: RateLimit-Policy, item: jira-burst-based, member: q }
        window: { header: RateLimit-Policy, item: jira-burst-based, member: w }
        remaining: { header: RateLimit, item: jira-burst-based, member: [r, a] }
        when: { header: RateLimit-Policy, item: jira-burst-based }
    # These are in points. A call is counted as one, and `observe` follows what it really cost.
    stated_app_quota:
      quota: auto
      per: hour
      by: [account, host, site]
      observe:
        limit: { header: RateLimit-Policy, item: global-app-quota, member: q }
        remaining: { header: RateLimit, item: global-app-quota, member: [r, a] }
        reset: { header: RateLimit, item: global-app-quota, member: [t, w] }
    stated_tenant_quota:
      quota: auto
      per: hour
      by: [account, host, site]
      observe:
        limit: { header: RateLimit-Policy, item: tenant-app-quota, member: q }
        remaining: { header: RateLimit, item: tenant-app-quota, member: [r, a] }
        reset: { header: RateLimit, item: tenant-app-quota, member: [t, w] }
