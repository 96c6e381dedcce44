hosts: [www.googleapis.com, generativelanguage.googleapis.com]
throttles:
  - call: POST /calendar/v3/calendars/primary/events
    answer: &quota { status: 403, json: { error: { errors: [{ reason: quotaExceeded }] } } }
    exhausts: 900
    stops: [PUT /calendar/v3/calendars/primary/events/1]
    spares: [GET /calendar/v3/calendars/primary/events, POST /drive/v3/files]
  - { call: GET /youtube/v3/search, answer: *quota, exhausts: 900, spares: [GET /youtube/v3/videos] }
  - call: PUT /v4/spreadsheets/s1/values/A1
    answer: { json: { error: { details: [{ reason: RATE_LIMIT_EXCEEDED }, { retryDelay: 36s }] } } }
    pauses: 36
    spares: [GET /v4/spreadsheets/s1/values/A1]
  - call: POST /gmail/v1/users/me/messages/send
    answer:
      headers: { date: "Tue, 05 Jan 2027 10:55:00 GMT" }
      json: { error: { message: "User-rate limit exceeded.  Retry after 2027-01-05T11:00:00.196Z (Mail sending)" } }
    pauses: 300.196
  - call: POST /v1beta/models/gemini-2.5-pro:generateContent
    answer: { json: { error: { details: [{ retryDelay: 36s }] } } }
    pauses: 36
    stops: [POST /v1beta/models/gemini-2.5-pro:streamGenerateContent]
    spares: [POST /v1beta/models/gemini-2.5-flash:generateContent]
