import { callApi, errorText } from "./api.js";
import { badge, make, stack } from "./dom.js";
import { amount, duration, time } from "./format.js";

/** @type {List<Backlog>} */
export const backlogs = {
  name: "backlogs",
  path: "calls",
  title: "Deferred calls",
  query: { limit: "1" },
  isUnpaged: true,
  columns: ["Provider", "Waiting#", "Running#", "Oldest#", "Drains in#", "Need a person#"],
  key: ({ provider }) => provider,
  cells(row) {
    const drain = row.drain_seconds === null ? "unknown" : duration(row.drain_seconds);
    return [
      stack(
        make("strong", row.provider),
        `${amount(row.done)} done · ${amount(row.expired)} expired`,
      ),
      make("strong", amount(row.waiting)),
      amount(row.running),
      row.waiting ? duration(row.oldest_seconds) : "",
      row.waiting ? drain : "",
      row.review ? badge(amount(row.review), "bad") : "0",
    ];
  },
};

/** @param {() => void} refresh @returns {List<DeferredCall>} */
export function callsForReview(refresh) {
  return {
    name: "calls",
    title: "Deferred calls that need a person",
    query: { limit: "10" },
    columns: ["Call", "Submitted", "Result", "Action#"],
    key: ({ reference }) => reference,
    cells: (call, status) => [
      stack(
        [make("strong", call.provider), ` · ${call.account} · ${call.route ?? call.method}`],
        `${call.caller} · ${call.reference}`,
      ),
      time(call.submitted_at),
      stack(badge(call.state, "bad"), call.detail),
      status.read_only ? "" : button(call, refresh),
    ],
  };
}

/** @param {DeferredCall} call @param {() => void} refresh */
function button({ reference }, refresh) {
  const label = `Dismiss ${reference}`;
  const element = make("button", "Dismiss", { type: "button", "aria-label": label });
  element.addEventListener("click", async () => {
    try {
      await callApi("calls/dismiss", { reference });
      refresh();
    } catch (error) {
      element.textContent = `Not dismissed: ${errorText(error)}`;
    }
  });
  return element;
}
