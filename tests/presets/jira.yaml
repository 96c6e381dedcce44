hosts: [acme.atlassian.net, api.atlassian.com]
limits:
  - calls: '^GET /rest/api/3/(\w+)'
    bucket: 35
    refill: 10
    states:
      x-ratelimit-limit: "{amount}"
      ratelimit-policy: '"jira-burst-based";q=10;w=1'
      ratelimit: '"jira-burst-based";a={left};w=1'
overloads:
  - { calls: ["GET /rest/api/3/issue/A-{n}"], accepted: 45 }
