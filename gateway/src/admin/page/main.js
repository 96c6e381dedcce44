import { ApiError, callApi, errorText } from "./api.js";
import { budgets } from "./budgets.js";
import { backlogs, callsForReview, waitingCalls } from "./calls.js";
import { find, ignoreDoubleClicks } from "./dom.js";
import { timeParts } from "./format.js";
import { incidents, queues, spenders } from "./lists.js";
import { pauses, startCountdowns } from "./pauses.js";
import { providers } from "./providers.js";
import { startSearch } from "./search.js";
import { Section } from "./section.js";
import { askForToken, showSignedIn, startSession } from "./session.js";
import { Suggestion } from "./suggestion.js";
import { Summary, showAlarms, showNode } from "./summary.js";
import { UsagePanel } from "./usage.js";
import { currentView, subjectOf } from "./view.js";

const REFRESH_MS = 2000;
/** With `REFRESH_MS`, this shows a gateway that hangs within five seconds. */
const STALE_MS = 2500;

const main = find("main", HTMLElement);
const live = find("live", HTMLInputElement);
const liveLabel = find("live-label", HTMLElement);

/** @template Row @param {List<Row>} list */
const section = (list) => new Section(list, refreshNow);
const lists = [
  new Summary(),
  section(pauses),
  section(budgets),
  section(spenders),
  section(queues),
  section(backlogs),
  section(callsForReview),
  section(waitingCalls),
  section(incidents),
];
const [providerList, usage, suggestion] = [section(providers), new UsagePanel(), new Suggestion()];

let timer = 0;
/** Counts refreshes, so that one that is late changes nothing. */
let latest = 0;
let updated = "";
/** @type {Panel[]} */
let shown = [];

function refreshNow() {
  refresh(true);
}

/** @param {boolean} isUrgent The user has asked for something new. */
async function refresh(isUrgent) {
  clearTimeout(timer);
  const own = ++latest;
  const slow = setTimeout(
    () => own === latest && showStale("the gateway does not answer"),
    STALE_MS,
  );
  try {
    /** @type {Status} */
    const status = await callApi("status");
    if (own === latest) show(status, isUrgent);
  } catch (error) {
    if (own !== latest) return;
    if (error instanceof ApiError && error.status === 401) {
      showAlarms([]);
      return askForToken();
    }
    showStale(errorText(error));
  } finally {
    clearTimeout(slow);
  }
  if (own === latest && live.checked && !document.hidden)
    timer = setTimeout(() => refresh(false), REFRESH_MS);
}

/** @param {Status} status @param {boolean} isUrgent */
function show(status, isUrgent) {
  const view = currentView();
  const [subject, words] = [subjectOf(view), view.filter?.split(/\s+/).filter(Boolean) ?? []];
  updated = new Date().toISOString();
  showSignedIn();
  showNode(status);
  main.classList.remove("stale");
  liveLabel.textContent = "Live";
  for (const tab of find("views", HTMLElement).children) {
    tab.ariaCurrent = tab.getAttribute("data-view") === (view.view ?? "") ? "page" : null;
  }
  const panels = panelsOf(view.view, subject, status);
  if (panels.length !== shown.length || panels.some((panel, index) => panel !== shown[index])) {
    main.replaceChildren(...panels.map((panel) => panel.element));
    shown = panels;
  }
  for (const panel of panels) panel.load({ status, view, subject, words, isUrgent });
}

/** @param {string | undefined} name @param {Subject} subject @param {Status} status @returns {Panel[]} */
function panelsOf(name, subject, status) {
  if (name === "usage") return [usage];
  if (name === "suggestion") return [suggestion];
  const names = Object.keys(subject);
  return [
    ...lists,
    ...(subject.provider || names.length === 0 ? [providerList] : []),
    ...(names.length > 0 && status.usage_names.length > 0 ? [usage] : []),
  ];
}

/** @param {string} cause */
function showStale(cause) {
  main.classList.add("stale");
  liveLabel.textContent = "Stale";
  showAlarms([
    `Not up to date: ${cause}.${updated && ` The last update was at ${timeParts(updated).join(" ")}.`}`,
  ]);
}

live.addEventListener("change", refreshNow);
document.addEventListener("outpace:change", refreshNow);
document.addEventListener("visibilitychange", () => {
  if (!document.hidden && live.checked) refresh(false);
});
addEventListener("hashchange", ({ oldURL }) => {
  const before = Object.fromEntries(new URLSearchParams(new URL(oldURL).hash.slice(1)));
  if (JSON.stringify(subjectOf(before)) !== JSON.stringify(subjectOf(currentView())))
    scrollTo(0, 0);
  refreshNow();
});
ignoreDoubleClicks();
startSession(refreshNow);
startSearch(refreshNow);
startCountdowns();
refreshNow();
