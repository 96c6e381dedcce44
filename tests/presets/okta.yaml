hosts: [acme.okta.com, acme.oktapreview.com, acme.okta-emea.com]
limits:
  - calls: '^GET /api/v1/(users|apps) '
    fixed: 50
    seconds: 60
    states: { x-rate-limit-limit: "{amount}", x-rate-limit-remaining: "{left}", x-rate-limit-reset: "{epoch}" }
    refuses: { json: { errorCode: E0000047 } }
  - { calls: "", concurrency: 35, refuses: &busy { headers: { x-rate-limit-limit: "0", x-rate-limit-remaining: "0", x-rate-limit-reset: "1799146800", date: "Tue, 05 Jan 2027 10:55:00 GMT" } } }
overloads:
  - { calls: ["GET /api/v1/users | authorization: SSWS t{n}", "GET /api/v1/apps | authorization: SSWS t{n}"], accepted: 96 }
throttles:
  - call: "GET /api/v1/users | authorization: SSWS a"
    answer: { headers: { x-rate-limit-limit: "600", x-rate-limit-reset: "1799146800", date: "Tue, 05 Jan 2027 10:59:20 GMT" } }
    pauses: 40
    stops: ["GET /api/v1/users | authorization: SSWS b"]
    spares: [GET /api/v1/users/00u1, GET /api/v1/groups]
  - { call: GET /api/v1/users, answer: *busy, pauses: 1, stops: [GET /api/v1/groups] }
