hosts:
  [a.crm.dynamics.com, a.api.crm4.dynamics.com, a.crm12.dynamics.com, a.crm17.dynamics.com, a.crm21.dynamics.com,
   a.crm.microsoftdynamics.us, a.crm.microsoftdynamics.de, a.crm.dynamics.cn]
limits:
  - { calls: /api/search/, sliding: 1, seconds: 1 }
overloads:
  - { calls: ['POST /api/search/v1.0/query | authorization: Bearer jwt{"oid": "u", "iat": {n}}'], accepted: 2 }
