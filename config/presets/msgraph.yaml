# Microsoft Graph.
# Figures come from public documents, and were not measured against the live API.
docs: { url: "https://learn.microsoft.com/en-us/graph/throttling-limits", reviewed: 2026-12-25 }
base_url: https://graph.microsoft.com
send_credential: { value: { header: Authorization, scheme: Bearer } }
# An app in a tenant. A token that is no JWT is an account of its own.
account: { jwt: [tid, appid, azp] }
paths: odata
values:
  app: { jwt: [appid, azp] }
  tenant: { jwt: [tid] }
  user: { jwt: [oid] }   # whose mailbox /me is
routes:
  outlook:
    match:
      - "/*/users/{mailbox}/messages/**"
      - "/*/users/{mailbox}/mailFolders/**"
      - "/*/users/{mailbox}/sendMail"
      - "/*/users/{mailbox}/events/**"
      - "/*/users/{mailbox}/calendar*/**"
      - "/*/users/{mailbox}/contact*/**"
      - "/*/me/messages/**"
      - "/*/me/mailFolders/**"
      - "/*/me/sendMail"
      - "/*/me/events/**"
      - "/*/me/calendar*/**"
      - "/*/me/contact*/**"
  batch: { match: "POST /*/$batch" }
  write: { match: "POST|PUT|PATCH|DELETE /**" }
request_id_header: request-id
# The directory's and SharePoint's limits depend on the tenant's size, and are left to their throttles.
limits:
  mailbox: { rate: 10000, per: 10m, by: [account, mailbox, user], routes: [outlook] }
  mailbox_parallel: { concurrency: 4, by: [account, mailbox, user], routes: [outlook] }
throttle:
  pause: [account]
  rules:
    - { name: mailbox, status: 429, routes: [outlook], pause: [account, route, mailbox, user] }
    - &writes
      name: writes
      status: 429
      routes: [write]
      when: { header: x-ms-throttle-scope, matches: "*/Write/*" }
      pause: [account, route, service]
    - { <<: *writes, pause: [account, route] }
    - { name: app, status: 429, when: { header: x-ms-throttle-scope, matches: "Application/*" }, pause: [app] }
    - { name: tenant, status: 429, when: { header: x-ms-throttle-scope, matches: "Tenant/*" }, pause: [tenant] }
    # Each call in a batch is throttled on its own.
    - name: batch
      status: [200, 424]
      routes: [batch]
      when: { json: "responses[].status", matches: 429 }
      pause: [account, route]
      wait: [{ json: "responses[].headers.Retry-After" }, { json: "responses[].headers.retry-after" }]
    # Each service throttles on its own.
    - { name: service, status: 429, pause: [account, service] }
    - { name: service, status: 503, when: { header: Retry-After }, pause: [account, service] }
# These give way to what your policy has in their place.
extras:
  values:
    # The first name in the path that is not just a user, a group or a site.
    service:
      endpoint: true
      pattern: '(?i)^\S+ /[^/]+/(?:me/|(?:users|groups)/[^/]+/)?([^/]+)'
      show: true
      aliases:
        directory:
          [me, users, groups, "member*", "transitiveMember*", owners, manager, "direct*", "delta*", "$*", applications,
           servicePrincipals, devices, domains, organization, "appRole*", "oauth2*", "*License*", "get*", "checkMember*"]
        files: ["drive*", sites, shares]
        teams: ["team*", chats, joinedTeams, appCatalogs]
        onenote: [onenote]
        planner: [planner]
