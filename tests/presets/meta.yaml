hosts: [graph.facebook.com]
limits:
  - calls: '/v\d+\.0/\d'
    sliding: 200
    seconds: 3600
    states: { x-app-usage: '{"call_count":{percent},"total_time":1,"total_cputime":1}' }
    refuses: &app { status: 403, json: { error: { type: OAuthException, code: 4 } } }
  - calls: '/act_(\d+)'
    sliding: 300
    seconds: 3600
    states:
      x-business-use-case-usage: '{"7":[{"type":"ads_management","call_count":1,"total_time":{percent},"estimated_time_to_regain_access":0}]}'
    refuses: { status: 400, json: { error: { code: 80004 } } }
overloads:
  - { calls: ["GET /v24.0/{n}/feed?access_token=t{n}"], accepted: 180 }
  - { calls: ["GET /v24.0/act_7/ads?access_token=t{n}"], accepted: 270 }
throttles:
  - { call: "GET /v24.0/me?access_token=a", answer: *app, pauses: 60, stops: ["GET /v24.0/1?access_token=b"] }
  - call: "POST /v24.0/me/feed | access_token=a"
    answer: { status: 400, json: { error: { code: 17 } } }
    pauses: 60
    stops: ["GET /v24.0/me?access_token=a"]
    spares: ["GET /v24.0/me?access_token=b"]
  - call: "GET /v24.0/act_7/ads?access_token=a"
    answer:
      status: 400
      headers: { x-business-use-case-usage: '{"7":[{"type":"ads_management","estimated_time_to_regain_access":9}]}' }
      json: { error: { code: 80004 } }
    pauses: 540
    stops: ["GET /act_7/campaigns?access_token=b"]
    spares: ["GET /v24.0/act_8/ads?access_token=a"]
  - { call: GET /v24.0/me, answer: { status: 400, json: { error: { type: OAuthException, code: 190 } } } }
