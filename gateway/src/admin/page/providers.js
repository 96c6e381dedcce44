import { actions, pauseButton } from "./actions.js";
import { badge, make, stack } from "./dom.js";
import { amount, counted, duration, roughly, sum } from "./format.js";
import { providerLink } from "./view.js";

const PAGE_SIZE = 10;

/** @type {List<ProviderLoad>} */
export const providers = {
  name: "providers",
  title: "Providers",
  query: {},
  columns: ["Provider", "State", "Calls a second#", "In flight#", "Waiting#", "Action#"],
  key: ({ name }) => name,
  page({ status, subject, words }, cursor) {
    const isWanted = (/** @type {ProviderLoad} */ { name }) =>
      (subject.provider ?? name) === name &&
      words.every((word) => name.toLowerCase().includes(word.toLowerCase()));
    const isPlain = (/** @type {ProviderLoad} */ load) =>
      !load.watched && outagesOf(load, status).length === 0;
    const all = status.providers
      .filter(isWanted)
      .sort((a, b) => Number(isPlain(a)) - Number(isPlain(b)));
    const end = Number(cursor ?? 0) + PAGE_SIZE;
    return {
      rows: all.slice(end - PAGE_SIZE, end),
      total: all.length,
      next: end < all.length ? String(end) : null,
    };
  },
  cells: (load, status) => [
    make("strong", providerLink(load.name)),
    make("div", [
      ...outagesOf(load, status).map(outage),
      load.watched ? watched(load.watched) : "Enforced",
    ]),
    roughly(load.calls_per_second),
    amount(load.in_flight),
    stack(
      amount(load.waiting),
      Boolean(load.deferred_waiting) && `and ${amount(load.deferred_waiting ?? 0)} deferred`,
    ),
    actions(status, [!load.watched && pauseButton({ provider: load.name })]),
  ],
};

/** @param {ProviderLoad} load @param {Status} status */
function outagesOf({ name }, status) {
  return status.outages.filter(({ provider }) => provider === name);
}

/** @param {Outage} outage */
function outage({ host, seconds, last_failure: failure, next_probe_seconds: probe }) {
  return stack(
    [badge("Down", "bad"), ` ${host}, for ${duration(seconds)}`],
    `last failure: ${failure} · next probe in ${duration(probe)}`,
  );
}

/** @param {Watched} watched */
function watched({ calls, would_have_waited: waited, would_have_refused: refused }) {
  /** @param {Record<string, number>} byReason @param {string} what */
  const line = (byReason, what) => {
    const each = Object.entries(byReason).map(([reason, calls]) => `${reason}: ${amount(calls)}`);
    return make(
      "div",
      `${amount(sum(Object.values(byReason)))} would have ${what}${each.length ? ` (${each.join(", ")})` : ""}`,
    );
  };
  return stack(
    [badge("Only watched", "plain"), ` ${counted(calls, "calls")} so far`],
    [line(waited, "waited"), line(refused, "been refused")],
  );
}
