hosts: [api.hubapi.com]
limits:
  - { calls: '/search ', sliding: 5, seconds: 1, refuses: &search { json: { errorType: RATE_LIMIT, policyName: SECONDLY } } }
overloads:
  - { calls: [POST /crm/objects/2026-03/contacts/search, POST /crm/v3/objects/deals/search], accepted: 12 }
throttles:
  - call: POST /crm/objects/2026-03/contacts/search
    answer: *search
    pauses: 1
    spares: [GET /crm/objects/2026-03/contacts]
