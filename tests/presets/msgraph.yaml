hosts: [graph.microsoft.com]
throttles:
  - call: "GET /v1.0/Users('a')/mailfolders('Inbox')/messages"
    answer: &limited { headers: { retry-after: "20" }, json: { error: { code: TooManyRequests } } }
    pauses: 20
    stops: [GET /v1.0/users/a/messages, POST /v1.0/users/a/sendmail]
    spares: [GET /v1.0/users/A/messages, "GET /v1.0/users('b')/Messages"]
  - call: GET /v1.0/sites/root/drive/items
    answer: *limited
    pauses: 20
    stops: [GET /v1.0/me/drive/root, "GET /v1.0/groups('g')/Drive"]
    spares: [GET /v1.0/users, GET /v1.0/me/messages, GET /v1.0/teams/1/channels]
  - call: POST /v1.0/groups
    answer: { headers: { retry-after: "20", x-ms-throttle-scope: Tenant_Application/Write/app/t } }
    pauses: 20
    stops: [PATCH /v1.0/users/a]
    spares: [GET /v1.0/groups, POST /v1.0/chats/1/messages]
