hosts: [gitlab.com]
limits:
  # The Free plan.
  - calls: 'private-token: (\w+)'
    fixed: 100
    seconds: 60
    states:
      ratelimit-limit: "{amount}"
      ratelimit-remaining: "{left}"
      ratelimit-observed: "{used}"
      ratelimit-reset: "{epoch}"
      ratelimit-name: throttle_authenticated_api
overloads:
  - { calls: ["GET /api/v4/projects/{n} | private-token: a"], accepted: 95 }
