# Amazon's Selling Partner API.
# Figures come from public documents, and were not measured against the live API.
docs: { url: "https://developer-docs.amazon.com/sp-api/docs/usage-plans-and-rate-limits", reviewed: 2026-12-29 }
base_url: https://sellingpartnerapi-na.amazon.com
hosts: [sellingpartnerapi-eu.amazon.com, sellingpartnerapi-fe.amazon.com]
send_credential:
  value: { header: x-amz-access-token }
  token: { header: x-amz-access-token }
# Tokens are opaque and last an hour, and nothing else names the seller. To keep a seller's budget
# across tokens, give an account `callers`, or set `account: null` if you have one seller.
account: { header: x-amz-access-token }
values:
  endpoint: { endpoint: true }
routes:
  orders: { match: "GET /orders/v0/orders" }
  order_search: { match: "GET /orders/*/orders" }
  order: { match: "GET /orders/*/orders/*" }
  order_items: { match: "GET /orders/v0/orders/*/orderItems" }
  financial_events: { match: "GET /finances/v0/financialEvents" }
  financial_groups: { match: "GET /finances/v0/financialEventGroups" }
  group_events: { match: "GET /finances/v0/financialEventGroups/*/financialEvents" }
  order_events: { match: "GET /finances/v0/orders/*/financialEvents" }
  create_report: { match: "POST /reports/*/reports" }
  report: { match: "GET /reports/*/reports/*" }
  report_document: { match: "GET /reports/*/documents/*" }
  create_feed: { match: "POST /feeds/*/feeds" }
  feed: { match: "GET /feeds/*/feeds/*" }
  catalog_search: { match: "GET /catalog/*/items" }
  catalog_item: { match: "GET /catalog/*/items/*" }
  inventory: { match: "GET /fba/inventory/*/summaries" }
  listing_search: { match: "GET /listings/*/items/*" }
  listing: { match: "GET /listings/*/items/*/*" }
  put_listing: { match: "PUT /listings/*/items/*/*" }
  patch_listing: { match: "PATCH /listings/*/items/*/*" }
  delete_listing: { match: "DELETE /listings/*/items/*/*" }
request_id_header: x-amzn-RequestId
limits:
  # Each operation has a bucket. Replies state its refill for this seller, but not its size.
  operation:
    bucket: auto
    start: 5
    refill: 5
    per: 1s
    by: [account, host, route]
    routes:
      [orders, order_search, order, order_items, financial_events, financial_groups, group_events, order_events,
       create_report, report, report_document, create_feed, feed, catalog_search, catalog_item, inventory,
       listing_search, listing, put_listing, patch_listing, delete_listing]
    observe: { refill: x-amzn-RateLimit-Limit }
    overrides:
      route=orders: { start: 20, refill: 0.0167 }
      route=order_search: { start: 20, refill: 0.0056 }
      route=order: &half { start: 30, refill: 0.5 }
      route=order_items: *half
      route=financial_events: *half
      route=financial_groups: *half
      route=group_events: *half
      route=order_events: *half
      route=create_report: { start: 15, refill: 0.0167 }
      route=report_document: { start: 15, refill: 0.0167 }
      route=report: { start: 15, refill: 2 }
      route=feed: { start: 15, refill: 2 }
      route=create_feed: { start: 15, refill: 0.0083 }
      route=catalog_search: &two { start: 2, refill: 2 }
      route=catalog_item: *two
      route=inventory: *two
      route=listing: { start: 10 }
      route=put_listing: { start: 10 }
throttle:
  # For an operation that has no route here.
  pause: [account, host, endpoint]
  # `QuotaExceeded` is brief, despite its name. Each wait is the time in which one token comes back.
  rules:
    - &operation { name: operation, status: 429, routes: [order_search], pause: [account, host, route], wait: 3m }
    - { <<: *operation, routes: [create_feed], wait: 2m }
    - { <<: *operation, routes: [orders, create_report, report_document], wait: 1m }
    - <<: *operation
      routes: [order, order_items, financial_events, financial_groups, group_events, order_events]
      wait: 2s
    - <<: *operation
      routes:
        [report, feed, catalog_search, catalog_item, inventory,
         listing_search, listing, put_listing, patch_listing, delete_listing]
      wait: 1s
refusals:
  - json: { errors: [{ code: QuotaExceeded, message: "Outpace holds this call back for {wait} s." }] }
