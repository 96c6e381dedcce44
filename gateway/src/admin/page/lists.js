import { actions, pauseButton } from "./actions.js";
import { badge, make, stack, timeElement } from "./dom.js";
import { amount, counted, duration, percent, roughly } from "./format.js";
import { deferredWaiting } from "./summary.js";
import { accountLink, callerLink, providerLink, scopeLinks, subjectOfScope } from "./view.js";

/** What happened to the call that was throttled. @type {Record<string, string>} */
const DECISIONS = {
  retry: "Call sent again",
  defer: "Call not sent again",
  review: "Call not sent again",
  stop: "Allowance used up",
};

/** @type {List<Spender>} */
export const spenders = {
  name: "spenders",
  title: "Top spenders",
  empty: () => "Nothing has been spent lately.",
  query: { limit: "5" },
  columns: ["Caller", "Pace#", "Spent#", "Action#"],
  key: ({ provider, scope, limit, caller }) => `${provider} ${scope} ${limit} ${caller}`,
  cells: (row, status) => [
    stack(make("strong", callerLink(row.caller)), [
      ...scopeLinks(row.provider, row.scope),
      ` · ${row.limit}`,
    ]),
    make("strong", row.pace_per_second > 0 ? `${roughly(row.pace_per_second * 60)}/min` : "idle"),
    stack(counted(row.spent, row.unit), `${percent(row.share)} of the limit`),
    actions(status, [
      pauseButton({ ...subjectOfScope(row.provider, row.scope), caller: row.caller }),
    ]),
  ],
};

/** @type {List<Queue>} */
export const queues = {
  name: "queues",
  title: "Queues",
  empty: (status) =>
    deferredWaiting(status.providers) === 0
      ? "No call is waiting."
      : "No live call is waiting. Deferred calls are listed below.",
  query: { limit: "5" },
  columns: ["Caller", "Waits for", "Calls#", "Action#"],
  key: ({ provider, account, caller }) => JSON.stringify([provider, account, caller]),
  cells: (row, status) => [
    stack(make("strong", callerLink(row.caller)), [
      providerLink(row.provider),
      " · ",
      accountLink(row.provider, row.account),
    ]),
    [...(row.paused ? ["a pause"] : []), ...row.limits].join(", ") || "its turn",
    stack(make("strong", amount(row.size)), `oldest ${duration(row.oldest_seconds)}`),
    actions(status, [pauseButton(row)]),
  ],
};

/**
 * What a throttle said about how long to wait.
 * @type {Record<string, string>}
 */
const WAITS = {
  seconds: "a wait in seconds",
  date: "a time to come back",
  nonstandard: "a wait in an unusual form",
  absent: "with no wait",
  malformed: "a wait that cannot be read",
  out_of_range: "a wait that is out of range",
};

/** @type {List<Incident>} */
export const incidents = {
  name: "incidents",
  title: "Incidents",
  empty: () => "No throttle is on record.",
  query: { limit: "10" },
  columns: ["Scope", "Received", "Call", "The provider said", "Decision", "Action#"],
  key: ({ id }) => id,
  cells(incident, status) {
    const { received_at: received, provider, caller, method, route, observed, decided } = incident;
    const hint = observed.retry_after.map((line) => `, Retry-After: ${line}`).join("");
    const paused = decided.resume_at && Date.parse(decided.resume_at) - Date.parse(received);
    return [
      make("span", scopeLinks(provider, decided.scope)),
      timeElement(received),
      stack(route ?? method, callerLink(caller)),
      stack(`${observed.status}${hint}`, WAITS[observed.read_as] ?? ""),
      stack(
        [
          typeof paused === "number"
            ? `Paused for ${duration(paused / 1000)} `
            : "Held until resumed ",
          decided.review && badge("needs review", "warning"),
        ],
        DECISIONS[decided.decision] ?? decided.decision,
      ),
      actions(status, [pauseButton(incident)]),
    ];
  },
};
