import { actions, cancelButton, dismissButton, pauseButton } from "./actions.js";
import { badge, make, stack, timeElement } from "./dom.js";
import { amount, counted, duration } from "./format.js";
import { accountLink, callerLink, providerLink } from "./view.js";

/** @type {List<Backlog>} */
export const backlogs = {
  name: "backlogs",
  path: "calls",
  title: "Deferred calls, by provider",
  query: { state: "waiting", limit: "1" },
  isUnpaged: true,
  columns: [
    "Provider",
    "Waiting#",
    "Running#",
    "Oldest#",
    "Drains in#",
    "Need a person#",
    "Action#",
  ],
  key: ({ provider }) => provider,
  cells(row, status) {
    const drain = row.drain_seconds === null ? "unknown" : duration(row.drain_seconds);
    return [
      stack(
        make("strong", providerLink(row.provider)),
        `${amount(row.done)} done · ${amount(row.expired)} expired`,
      ),
      make("strong", amount(row.waiting)),
      amount(row.running),
      row.waiting ? duration(row.oldest_seconds) : "",
      row.waiting ? drain : "",
      row.review ? badge(amount(row.review), "bad") : "0",
      actions(status, [pauseButton({ provider: row.provider })]),
    ];
  },
};

/** @type {List<DeferredCall>} */
export const callsForReview = {
  name: "calls",
  title: "Deferred calls that need a person",
  query: { limit: "10" },
  columns: ["Call", "Submitted", "Ended", "Result", "Action#"],
  key: ({ reference }) => reference,
  cells: (call, status) => [
    name(call),
    timeElement(call.submitted_at),
    call.ended_at ? timeElement(call.ended_at) : "not yet",
    stack([badge(call.state, "bad"), ` ${attempts(call)}`], call.detail),
    actions(status, [pauseButton(call), dismissButton(call)]),
  ],
};

/** @type {List<DeferredCall>} */
export const waitingCalls = {
  id: "waiting",
  name: "calls",
  title: "Deferred calls that wait",
  query: { state: "waiting", limit: "5" },
  columns: ["Call", "Submitted", "Expires", "So far", "Action#"],
  key: ({ reference }) => reference,
  cells: (call, status) => [
    name(call),
    timeElement(call.submitted_at),
    timeElement(call.deadline),
    stack(attempts(call), call.detail),
    actions(status, [pauseButton(call), cancelButton(call)]),
  ],
};

/** @param {DeferredCall} call */
function name({ provider, account, route, method, caller, reference }) {
  return stack(
    [
      make("strong", providerLink(provider)),
      " · ",
      accountLink(provider, account),
      ` · ${route ?? method}`,
    ],
    [callerLink(caller), ` · ${reference}`],
  );
}

/** @param {DeferredCall} call */
function attempts({ attempts, status }) {
  if (attempts === 0) return "not sent";
  return `${status === null ? "no reply" : `status ${status}`} after ${counted(attempts, "attempts")}`;
}
