# GitHub's REST and GraphQL APIs. Paths under /api are those of Enterprise Server.
# Figures come from public documents, and were not measured against the live API.
docs: { url: "https://docs.github.com/en/rest/using-the-rest-api/rate-limits-for-the-rest-api", reviewed: 2026-12-25 }
base_url: https://api.github.com
send_credential: { value: { header: Authorization, scheme: Bearer } }
# All of a user's tokens share one budget: list them together under `accounts`.
account: { header: Authorization }
accounts:
  anonymous:
    limits: { core: 60, search: 10 }
cache: { revalidate: true, unvalidated_links: true }
# Each of these has a budget apart from `core`.
routes:
  search: { match: ["GET /search/**", "GET /api/v3/search/**"] }
  code_search: { match: ["GET /search/code", "GET /api/v3/search/code"] }
  graphql: { match: ["POST /graphql", "POST /api/graphql"] }
  rate_limit: { match: ["GET /rate_limit", "GET /api/v3/rate_limit"] }
  audit_log: { match: ["/orgs/*/audit-log", "/enterprises/*/audit-log"] }
  scim: { match: "/scim/**" }
  dependency_sbom: { match: "/repos/*/*/dependency-graph/sbom" }
  dependency_snapshots: { match: "/repos/*/*/dependency-graph/snapshots" }
request_id_header: X-GitHub-Request-Id
limits:
  # Most users and apps have 5,000, an Actions token 1,000, and Enterprise Cloud up to 15,000.
  # Enterprise Server has no limits unless they are switched on.
  core:
    rate: auto
    start: 5000
    per: 1h
    except_routes:
      [search, code_search, graphql, rate_limit, audit_log, scim, dependency_sbom, dependency_snapshots]
    refund: [not_modified]
    observe: &count
      limit: X-RateLimit-Limit
      remaining: X-RateLimit-Remaining
      reset: X-RateLimit-Reset
      format: epoch
      # A resource that has no route here is counted apart, once a reply has named it.
      pool: X-RateLimit-Resource
      when: { header: X-RateLimit-Resource, matches: core }
  search:
    rate: auto
    start: 30
    per: 1m
    routes: [search]
    observe: { <<: *count, pool: null, when: { header: X-RateLimit-Resource, matches: search } }
  code_search:
    rate: auto
    start: 10
    per: 1m
    routes: [code_search]
    observe: { <<: *count, pool: null, when: { header: X-RateLimit-Resource, matches: code_search } }
  # As for `core`. A query is counted as one point, and `observe` follows what it really cost.
  graphql:
    rate: auto
    start: 5000
    per: 1h
    unit: points
    routes: [graphql]
    observe: { <<: *count, pool: null, when: { header: X-RateLimit-Resource, matches: graphql } }
  # A secondary limit. Others are under `extras`.
  parallel: { concurrency: 100 }
throttle:
  pause: [account]
  backoff: { max: 15m }
  # Any other 403 is about permissions.
  rules:
    # These have budgets of their own, but no route here.
    - name: primary
      status: [403, 429]
      when:
        - &spent { header: X-RateLimit-Remaining, matches: 0 }
        - header: X-RateLimit-Resource
          matches: [integration_manifest, source_import, "code_scanning_*", actions_runner_registration]
      pause: [account, endpoint]
      wait: &reset [{ header: X-RateLimit-Reset, format: epoch }, 60s]
    - &primary
      name: primary
      status: [403, 429]
      when: *spent
      pause: [account, route]
      wait: *reset
    - &secondary { name: secondary, status: 429, wait: 60s }
    - { <<: *secondary, status: 403, when: { header: Retry-After } }
    - { <<: *secondary, status: 403, when: { json: message, matches: "*secondary rate*" } }
    - <<: *secondary
      status: 403
      when: { json: documentation_url, matches: ["*secondary-rate-limits", "*#abuse-rate-limits"] }
    - <<: *secondary
      status: [200, 403]
      routes: [graphql]
      when: { json: "errors[].message", matches: "*secondary rate*" }
    # RATE_LIMIT, and either type while points remain, are unconfirmed.
    - <<: *primary
      status: 200
      routes: [graphql]
      when: [*spent, &limited { json: "errors[].type", matches: [RATE_LIMITED, RATE_LIMIT] }]
    - { name: graphql, status: 200, routes: [graphql], when: *limited, pause: [account, route], wait: 60s }
refusals:
  # Octokit's throttling plug-in reads these, and not Retry-After.
  - headers: { X-RateLimit-Remaining: 0, X-RateLimit-Reset: "{reset}" }
# These give way to what your policy has in their place.
extras:
  values:
    verb: { endpoint: true, pattern: '^(\S+)', show: true }
    # What follows the repository, the organisation or the user, which share an endpoint's limit.
    endpoint: { endpoint: true, pattern: '^\S+ (?:/api/v3)?(?:/repos/[^/]+/[^/]+|/orgs/[^/]+|/users/[^/]+)?(/.*)' }
    # GitHub does not list the calls that create content. These are the ones that notify people.
    creates:
      endpoint: true
      pattern: '^POST (?:/api/v3)?(?:/repos/[^/]+/[^/]+(?:/[^/]+)*?)?/(issues|pulls|comments|replies|reviews|releases|gists)$'
      aliases: { content: "*" }
  # The secondary limits. Those on content include work in the browser, which the gateway cannot see.
  limits:
    # 900 points for each endpoint, of which a write costs 5.
    endpoint_reads: { rate: 900, per: 1m, by: [account, endpoint], only: { verb: [GET, HEAD, OPTIONS] } }
    endpoint_writes:
      rate: 180
      per: 1m
      by: [account, verb, endpoint]
      only: { verb: [POST, PUT, PATCH, DELETE] }
      except_routes: [graphql]
    # 2,000 points. A mutation costs 5, but is counted here as a query is.
    graphql_calls: { rate: 2000, per: 1m, routes: [graphql] }
    content_minute: { rate: 80, per: 1m, only: { creates: content } }
    content_hour: { rate: 500, per: 1h, only: { creates: content } }
