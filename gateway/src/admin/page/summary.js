// The top of the page: alarms, the heading of a view, and the node's figures.

import { actions, pauseButton } from "./actions.js";
import { find, make, update } from "./dom.js";
import { amount, counted, duration, roughly, sum } from "./format.js";
import { link, providerLink } from "./view.js";

const MAX_OUTAGES = 5;
const MAX_WATCHED = 5;

/** Null if the store cannot say. @param {ProviderLoad[]} loads */
export function deferredWaiting(loads) {
  const each = loads.map((load) => load.deferred_waiting);
  return each.includes(null) ? null : sum(each.map(Number));
}

/** @param {Status} status */
export function showNode(status) {
  const rights = status.read_only ? " · read only" : "";
  find("node", HTMLElement).textContent =
    `${status.version} · policy ${status.policy_revision}${rights}`;
  showAlarms([
    status.store_trouble &&
      `The store cannot be used: ${status.store_trouble}. The lists have only what this node knows.`,
    status.store_warning,
    status.reload_failed &&
      "The policy on disk is invalid, so an older one is in force. See the log.",
    status.draining && "This node is draining: it is finishing its calls, and will then stop.",
    ...status.providers.map(
      ({ name, accounts_keep_changing }) =>
        accounts_keep_changing &&
        `Nearly every call to ${name} makes a new account, so limits by account stop nothing.`,
    ),
    ...status.outages.slice(0, MAX_OUTAGES).map(outageText),
    status.hosts_down > MAX_OUTAGES && `${amount(status.hosts_down)} hosts are down in all.`,
  ]);
}

/** @param {(string | false | null)[]} alarms */
export function showAlarms(alarms) {
  update(
    find("alarms", HTMLElement),
    alarms.filter(Boolean).map((alarm) => make("p.alarm", alarm)),
  );
}

/** @implements {Panel} */
export class Summary {
  #heading = make("div.subject");
  #watched = make("div", [], { id: "watched" });
  #tiles = make("dl", [], { id: "tiles" });
  element = make("div.summary", [this.#heading, this.#watched, this.#tiles]);

  /** @param {Context} context */
  async load({ status, subject }) {
    const { provider, ...narrower } = subject;
    const loads = status.providers.filter(({ name }) => (provider ?? name) === name);
    update(this.#heading, heading(subject, status));
    update(this.#watched, watchedLines(loads));
    // These figures are kept for each provider, and for nothing narrower.
    update(this.#tiles, Object.keys(narrower).length ? [] : tiles(loads));
  }
}

/** @param {Subject} subject @param {Status} status */
function heading(subject, status) {
  const { provider, ...narrower } = subject;
  const names = Object.entries(narrower)
    .map(([name, value]) => `${name} ${value}`)
    .join(", ");
  if (!names && !provider) return [];
  const title = names
    ? [names, ...(provider ? [" at ", providerLink(provider)] : [])]
    : `provider ${provider}`;
  return [
    make("h2", title, { id: "subject-title" }),
    make("div", actions(status, [pauseButton(subject)])),
  ];
}

/** @param {ProviderLoad[]} loads */
function tiles(loads) {
  const deferred = deferredWaiting(loads);
  const figures = Object.entries({
    "Calls a second": roughly(sum(loads.map((load) => load.calls_per_second))),
    "In flight": amount(sum(loads.map((load) => load.in_flight))),
    Waiting: amount(sum(loads.map((load) => load.waiting))),
    "Longest wait": duration(Math.max(0, ...loads.map((load) => load.oldest_seconds))),
    "Deferred, waiting": deferred === null ? "Unknown" : amount(deferred),
  });
  return figures.map(([name, value]) => make("div.card", [make("dt", name), make("dd", value)]));
}

/** @param {ProviderLoad[]} loads */
function watchedLines(loads) {
  const total = (/** @type {Record<string, number>} */ byReason) =>
    amount(sum(Object.values(byReason)));
  const all = loads.flatMap(({ name, watched }) => (watched ? [{ name, ...watched }] : []));
  const lines = all
    .slice(0, MAX_WATCHED)
    .map((one) =>
      make("p.watched", [
        make("strong", [providerLink(one.name), " is only watched: no call is held back."]),
        ` Of ${counted(one.calls, "calls")}, ${total(one.would_have_waited)} would have waited`,
        ` and ${total(one.would_have_refused)} would have been refused. `,
        link("See the suggested policy", { view: "suggestion" }),
      ]),
    );
  const more = `${amount(all.length)} providers are only watched in all.`;
  return all.length > MAX_WATCHED ? [...lines, make("p.watched", more)] : lines;
}

/** @param {Outage} outage */
function outageText({ provider, host, seconds, last_failure: failure }) {
  return `Outage: ${provider} at ${host} has been down for ${duration(seconds)} (${failure}).`;
}
