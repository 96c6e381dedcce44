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

# Each team's money, over both providers. `outpace usage --by caller,model` shows where it went.
limits:
  teams: { quota: 2000, unit: usd, per: month, by: [caller], overrides: { interns: 50 } }

providers:
  # The presets follow the limits that replies state, and know where each key goes.
  openai:
    preset: openai
    credential: ${OPENAI_KEY}
    # Dollars for a million tokens. These are examples: type today's, or use `file`.
    prices:
      "gpt-4o-mini*": { input: 0.15, cached_input: 0.075, output: 0.6 }
      "*": { input: 2.5, cached_input: 1.25, output: 10 }
  anthropic:
    preset: anthropic
    credential: ${ANTHROPIC_KEY}
    prices:
      "*": { input: 3, cached_input: 0.3, cache_write: 3.75, output: 15 }
