# A platform team holds the company's LLM keys, and teams call through the gateway.
#
# A team changes two settings of its SDK:
#
#   OpenAI(base_url="http://127.0.0.1:8080/openai/v1", api_key="search:PASSWORD")
#   Anthropic(base_url="http://127.0.0.1:8080/anthropic", api_key="search:PASSWORD")
#
# To serve other machines, add `server: { listen: 0.0.0.0:8080, tls: { cert: cert.pem, key: key.pem } }`.
callers:
  search:
    password: ${SEARCH_PASSWORD}
    priority: high
    allow:
      openai: {}
      anthropic: {}
  interns:
    password: ${INTERNS_PASSWORD}
    priority: low
    allow:
      openai: { model: ["gpt-4o-mini*"], match: ["POST /v1/chat/completions"] }

providers:
  # The presets follow the limits that replies state, and know where each key goes.
  openai:
    preset: openai
    credential: ${OPENAI_KEY}
    limits:
      team: { quota: 20000, per: day, by: [caller], own_budget: true, overrides: { interns: 500 } }
  anthropic:
    preset: anthropic
    credential: ${ANTHROPIC_KEY}
