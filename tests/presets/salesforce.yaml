hosts: [acme.my.salesforce.com]
limits:
  - calls: ""
    sliding: 60
    seconds: 86400
    states: { sforce-limit-info: "api-usage={used}/{amount}; per-app-api-usage=1/250(appName=x)" }
    refuses: { status: 403, json: [{ errorCode: REQUEST_LIMIT_EXCEEDED, message: TotalRequests Limit exceeded. }] }
overloads:
  - { calls: ["GET /services/data/v62.0/query | authorization: Bearer t{n}"], accepted: 58 }
