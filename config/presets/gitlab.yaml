# GitLab's API, with the amounts of GitLab.com. A self-managed server has its own, or none.
# Figures come from public documents, and were not measured against the live API.
docs: { url: "https://docs.gitlab.com/user/gitlab_com/rate_limits/", reviewed: 2026-12-25 }
base_url: https://gitlab.com
send_credential: { value: { header: Authorization, scheme: Bearer } }
# All of a user's tokens share one budget: list them together under `accounts`.
account:
  header: [PRIVATE-TOKEN, JOB-TOKEN, Authorization]
  query: [private_token, access_token]
accounts:
  anonymous:
    limits: { minute: 500 }
routes:
  api: { match: ["/api/**", "/api/v4/{resource}/**", "/api/v4/projects/*/{resource}/**"] }
  search: { match: ["GET /api/v4/search", "GET /api/v4/*/*/search", "GET /api/v4/projects/*/search"] }
  new_issue: { match: "POST /api/v4/projects/*/issues" }
  new_note: { match: "POST /api/v4/projects/*/*/*/notes" }
limits:
  minute:
    quota: auto
    start: 2000
    per: minute
    routes: [api, search, new_issue, new_note]
    observe:
      # It is rescaled to a minute. Where the real period is another, the count and its reset decide.
      limit: RateLimit-Limit
      remaining: RateLimit-Remaining
      # Here it is a point in time.
      reset: RateLimit-Reset
      format: epoch
      pool: RateLimit-Name
  # For all that comes from one IP address.
  address: { quota: 2000, per: minute, by: [] }
  search: { rate: 100, per: 1m, routes: [search] }
  new_issues: { rate: 200, per: 1m, routes: [new_issue] }
  new_notes: { rate: 60, per: 1m, routes: [new_note] }
throttle:
  # A 429 while calls remain comes from one endpoint's own limit.
  pause: [account, route, resource]
  rules:
    - name: user
      status: 429
      when: { header: RateLimit-Remaining, matches: 0 }
      pause: [account]
      wait: { header: RateLimit-Reset, format: epoch }
# These give way to what your policy has in their place.
extras:
  limits:
    # The Free plan may have only 100 a minute, so a new account begins slowly, until a reply states its amount.
    in_flight:
      concurrency: auto
      routes: [api, search, new_issue, new_note]
      observe: { limit: RateLimit-Limit, when: { header: RateLimit-Name, matches: "*api*" } }
