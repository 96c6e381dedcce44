import { badge, make, stack } from "./dom.js";
import { amount, duration, percent, scope, time } from "./format.js";

/** @type {List<Spender>} */
export const spenders = {
  name: "spenders",
  title: "Top spenders",
  empty: "Nothing has been spent lately.",
  query: { limit: "5" },
  columns: ["Caller", "Spent#", "Of the limit#"],
  key: ({ provider, scope, limit, caller }) => `${provider} ${scope} ${limit} ${caller}`,
  cells: (row) => [
    stack(make("strong", row.caller), `${row.provider} · ${scope(row.scope)} · ${row.limit}`),
    stack(`${amount(row.spent)} ${row.unit}`, `${amount(row.pace_per_second * 60)}/min`),
    make("strong", percent(row.share)),
  ],
};

/** @type {List<Queue>} */
export const queues = {
  name: "queues",
  title: "Queues",
  empty: "No call is waiting.",
  query: { limit: "5" },
  columns: ["Caller", "Waits for", "Calls#", "Oldest#"],
  key: ({ provider, account, caller }) => JSON.stringify([provider, account, caller]),
  cells: (row) => [
    stack(make("strong", row.caller), `${row.provider} · ${row.account}`),
    [...(row.paused ? ["a pause"] : []), ...row.limits].join(", ") || "its turn",
    make("strong", amount(row.size)),
    duration(row.oldest_seconds),
  ],
};

/** @type {List<Incident>} */
export const incidents = {
  name: "incidents",
  title: "Incidents",
  empty: "No provider has throttled a call.",
  query: { limit: "10" },
  columns: ["Scope", "Received", "Call", "The provider said", "Decision"],
  key: ({ id }) => id,
  cells({ received_at: received, provider, caller, method, route, observed, decided }) {
    const hint = observed.retry_after.map((line) => `, Retry-After: ${line}`).join("");
    const paused = decided.resume_at && Date.parse(decided.resume_at) - Date.parse(received);
    return [
      make("span", [make("strong", provider), ` · ${scope(decided.scope)}`]),
      time(received),
      stack(route ?? method, caller),
      stack(`${observed.status}${hint}`, `read as ${observed.read_as.replaceAll("_", " ")}`),
      stack(
        [
          decided.decision !== "review" && `${decided.decision} `,
          decided.review && badge("needs review", "warning"),
        ],
        typeof paused === "number" ? `paused for ${duration(paused / 1000)}` : "held",
      ),
    ];
  },
};
