import { ApiError, callApi, errorText, hasToken, useToken } from "./api.js";
import { budgets } from "./budgets.js";
import { backlogs, callsForReview } from "./calls.js";
import { find, make, update } from "./dom.js";
import { amount, duration } from "./format.js";
import { incidents, queues, spenders } from "./lists.js";
import { pauses, startPauses } from "./pauses.js";
import { Section } from "./section.js";

const REFRESH_MS = 2000;
const FILTER_DELAY_MS = 150;
const MAX_OUTAGES = 5;
const MAX_WATCHED = 5;

const main = find("main", HTMLElement);
const filter = find("filter", HTMLInputElement);
const live = find("live", HTMLInputElement);
const login = find("login", HTMLFormElement);
const token = find("token", HTMLInputElement);

const sections = [
  new Section(pauses, refresh),
  new Section(budgets, refresh),
  new Section(spenders, refresh),
  new Section(queues, refresh),
  new Section(backlogs, refresh),
  new Section(callsForReview(refresh), refresh),
  new Section(incidents, refresh),
];

let timer = 0;

async function refresh() {
  clearTimeout(timer);
  try {
    /** @type {Status} */
    const status = await callApi("status");
    await Promise.all(sections.map((section) => section.load(filter.value.trim(), status)));
    showStatus(status);
  } catch (error) {
    if (error instanceof ApiError && error.status === 401) return askForToken();
    main.classList.add("stale");
    showAlarms([`Not up to date: ${errorText(error)}.`]);
  }
  if (live.checked && !document.hidden) refreshIn(REFRESH_MS);
}

/** @param {number} milliseconds */
function refreshIn(milliseconds) {
  clearTimeout(timer);
  timer = setTimeout(refresh, milliseconds);
}

/** @param {Status} status */
function showStatus(status) {
  showMain(true);
  main.classList.remove("stale");
  const rights = status.read_only ? " · read only" : "";
  find("node", HTMLElement).textContent =
    `${status.version} · policy ${status.policy_revision}${rights}`;
  showAlarms([
    status.store_trouble && `The store cannot be used: ${status.store_trouble}`,
    status.store_warning,
    status.reload_failed &&
      "The policy on disk is invalid, so an older one is in force. See the log.",
    status.draining && "This node is draining.",
    ...status.providers.map(
      ({ name, accounts_keep_changing }) =>
        accounts_keep_changing &&
        `Nearly every call to ${name} makes a new account, so limits by account stop nothing.`,
    ),
    ...status.outages.slice(0, MAX_OUTAGES).map(outageText),
    status.hosts_down > MAX_OUTAGES && `${amount(status.hosts_down)} hosts are down in all.`,
  ]);
  const each = (/** @type {keyof Load} */ member) => status.providers.map((load) => load[member]);
  const sum = (/** @type {number[]} */ values) => amount(values.reduce((a, b) => a + b, 0));
  const figures = Object.entries({
    "Calls a second": sum(each("calls_per_second")),
    "In flight": sum(each("in_flight")),
    Waiting: sum(each("waiting")),
    "Longest wait": duration(Math.max(0, ...each("oldest_seconds"))),
  });
  const tiles = figures.map(([name, value]) =>
    make("div.card", [make("dt", name), make("dd", value)]),
  );
  update(find("tiles", HTMLElement), tiles);
  const watched = status.providers.flatMap(({ name, watched }) =>
    watched ? [watchedLine(name, watched)] : [],
  );
  if (watched.length > MAX_WATCHED) {
    const all = `${amount(watched.length)} providers are only watched in all.`;
    watched.splice(MAX_WATCHED, watched.length, make("p.watched", all));
  }
  update(find("watched", HTMLElement), watched);
}

/** @param {string} name @param {Watched} watched */
function watchedLine(name, watched) {
  const sum = (/** @type {Record<string, number>} */ byReason) =>
    amount(Object.values(byReason).reduce((a, b) => a + b, 0));
  return make("p.watched", [
    make("strong", `${name} is only watched: no call is held back.`),
    ` Of ${amount(watched.calls)} calls, ${sum(watched.would_have_waited)} would have waited`,
    ` and ${sum(watched.would_have_refused)} would have been refused.`,
  ]);
}

/** @param {Status["outages"][0]} outage */
function outageText({ provider, host, seconds, last_failure: failure }) {
  return `Outage: ${provider} at ${host} has been down for ${duration(seconds)} (${failure}).`;
}

/** @param {(string | false | null)[]} alarms */
function showAlarms(alarms) {
  const lines = alarms.filter(Boolean).map((alarm) => make("p.alarm", alarm));
  update(find("alarms", HTMLElement), lines);
}

/** @param {boolean} isShown */
function showMain(isShown) {
  main.hidden = !isShown;
  find("controls", HTMLElement).hidden = !isShown;
  login.hidden = isShown;
  // A hidden field keeps the focus until the next frame, and would swallow keys.
  if (isShown) token.blur();
}

function askForToken() {
  showMain(false);
  showAlarms([]);
  find("login-error", HTMLElement).textContent = hasToken() ? "That token was refused." : "";
  token.focus();
}

login.addEventListener("submit", (event) => {
  event.preventDefault();
  useToken(token.value.trim());
  login.reset();
  refresh();
});
filter.addEventListener("input", () => {
  // Keep the filter in the address, so that a link to the page shows the same view.
  history.replaceState(null, "", `#${new URLSearchParams({ filter: filter.value })}`);
  refreshIn(FILTER_DELAY_MS);
});
live.addEventListener("change", refresh);
document.addEventListener("visibilitychange", () => {
  if (!document.hidden && live.checked) refresh();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "/" && !(event.target instanceof HTMLInputElement)) {
    event.preventDefault();
    filter.focus();
  }
});

filter.value = new URLSearchParams(location.hash.slice(1)).get("filter") ?? "";
main.append(...sections.map((section) => section.element));
startPauses(refresh);
refresh();
