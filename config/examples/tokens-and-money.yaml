# yaml-language-server: $schema=../policy.schema.json
#
# The provider's tokens per minute for each model, and our own monthly budget for each team.
# Both are reserved from the request, then settled from the usage that the reply states.
callers:
  chatbot: { password: "${CHATBOT_PASSWORD}", group: support }
  triage: { password: "${TRIAGE_PASSWORD}", group: support }
  notebooks: { password: "${NOTEBOOKS_PASSWORD}", group: research }

providers:
  llm:
    base_url: https://api.llm.example
    values:
      model: { json: model, show: true }
    routes:
      chat:
        match: "POST /v1/chat/completions"
        cost:
          tokens:
            estimate:
              - { size: true, weight: 0.25 }   # about four bytes a token
              - { json: max_tokens, default: 1000 }
            settle: { json: usage.total_tokens }
          cents:
            estimate:
              - size: true
                weight: { by: model, values: { small: 0.000005 }, default: 0.000075 }
              - json: max_tokens
                default: 1000
                # Cents a token. A model that is not named is priced like the dearest.
                weight: &output { by: model, values: { small: 0.00008 }, default: 0.0015 }
            settle:
              - json: usage.prompt_tokens
                weight: { by: model, values: { small: 0.00002 }, default: 0.0003 }
              - json: usage.completion_tokens
                weight: *output
    limits:
      tokens:
        rate: 30000
        unit: tokens
        per: 1m
        by: [account, model]
        routes: [chat]
        overrides: { small: 200000 }
      money:
        quota: 50000
        unit: cents
        per: month
        by: [group]
        routes: [chat]
        overrides: { research: 200000 }
        own_budget: true
    throttle: { pause: [account, model] }
    queue: { max_wait: 1m }
