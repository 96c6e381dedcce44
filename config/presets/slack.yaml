# Slack's Web API.
# Figures come from public documents, and were not measured against the live API.
docs: { url: "https://docs.slack.dev/apis/web-api/rate-limits", reviewed: 2026-12-25 }
base_url: https://slack.com
# An app's tokens in one workspace share one budget: list them together under `accounts`.
account: { header: Authorization, query: token }
values:
  method: { path: method, show: true }
  channel: { query: channel, json: channel }   # not seen in a form body
# A failure comes as a 200, and a GET may change things (both unconfirmed).
cache: false
routes:
  method: { match: "/api/{method}", idempotent: false }
  list: { match: "/api/conversations.list", idempotent: true }
  history: { match: "/api/conversations.history", idempotent: true }
  replies: { match: "/api/conversations.replies", idempotent: true }
  post: { match: "/api/chat.postMessage", idempotent: false }
limits:
  list: { rate: 20, per: 1m, routes: [list] }
  # Give `rate`: 50, or 1 for a newer app that is sold outside the Marketplace.
  history: { per: 1m, by: [account, route], routes: [history, replies] }
  # Give `rate`: about 1, and short bursts are tolerated.
  post: { per: 1s, by: [account, channel], routes: [post] }
throttle:
  # That method alone.
  pause: [account, route, method]
