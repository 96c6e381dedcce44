hosts: [api.github.com]
limits:
  - { calls: '^POST /repos/\w+/\w+/issues', sliding: 80, seconds: 60, refuses: &secondary { status: 403, json: { message: secondary rate limit } } }
  - { calls: '^PATCH /repos/\w+/\w+/labels/', sliding: 180, seconds: 60, refuses: *secondary }
overloads:
  - { calls: ["POST /repos/o/r/issues | authorization: token a", "POST /repos/o/s/issues/{n}/comments | authorization: token a"], accepted: 80 }
  - { calls: ["PATCH /repos/o/r/labels/{n} | authorization: token a", "PATCH /repos/p/s/labels/{n} | authorization: token a"], accepted: 180 }
throttles:
  - call: "POST /repos/o/r/code-scanning/sarifs | authorization: token a"
    answer: { status: 403, headers: { x-ratelimit-remaining: "0", x-ratelimit-resource: code_scanning_upload, retry-after: "90" } }
    pauses: 90
    spares: ["GET /repos/o/r | authorization: token a"]
