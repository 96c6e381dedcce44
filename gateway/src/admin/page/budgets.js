import { actions, forgetButton, pauseButton } from "./actions.js";
import { badge, make, stack } from "./dom.js";
import { amount, counted, duration, pairs, roughly } from "./format.js";
import { callerLink, scopeLinks, subjectOfScope } from "./view.js";

const URGENCY = { spent: 0, running_out: 1, at_limit: 2, ok: 2 };

/** @type {Record<number, string>} */
const PERIODS = { 1: "second", 60: "minute", 3600: "hour", 86400: "day", 604800: "week" };
const PLOT_HEIGHT = 40;
const CALLERS_SHOWN = 3;

/** @type {List<Budget>} */
export const budgets = {
  name: "budgets",
  title: "Budgets",
  empty: () => "No limit applies.",
  query: { order: "fullest", limit: "25" },
  columns: ["Budget", "Left", "Recent spend", "Outlook", "Spent by", "Action#"],
  key,
  // The API sends the fullest budgets. Sort them coarsely, so that rows do not jump at each refresh.
  order: (a, b, words) =>
    misses(a, words) - misses(b, words) || urgency(a) - urgency(b) || key(a).localeCompare(key(b)),
  cells(budget, status) {
    const spenders = budget.recent?.callers.slice(0, CALLERS_SHOWN) ?? [];
    const pause = pauseButton(
      subjectOfScope(budget.provider, budget.scope),
      spenders.map(({ caller }) => caller),
    );
    return [
      name(budget),
      left(budget),
      plot(budget),
      forecast(budget),
      make("div.callers", spenders.map(spender)),
      actions(status, [pause, forgetButton(budget)]),
    ];
  },
};

/** How many of the filter's words are not the whole of a name. @param {Budget} budget @param {string[]} words */
function misses({ provider, scope, limit }, words) {
  const names = [
    provider,
    limit,
    ...pairs(scope).flatMap(([name, value]) => [value, `${name}=${value}`]),
  ];
  return words.filter((word) => !names.some((name) => name.toLowerCase() === word.toLowerCase()))
    .length;
}

/** Green is only for a budget that is known to have room. @param {Budget} budget */
function tone({ state, paused, too_early: isTooEarly, held_cost: held }) {
  if (state === "spent") return "bad";
  if (state === "running_out" || paused || held !== null) return "warning";
  return state === "at_limit" || isTooEarly ? "plain" : "good";
}

/** @param {Budget} budget */
function key({ provider, scope, limit }) {
  return `${provider} ${scope} ${limit}`;
}

/** A rank: the lowest is the most urgent. @param {Budget} budget */
function urgency({ state, capacity, remaining, observed_remaining: observed }) {
  const left = Math.min(remaining, observed ?? remaining) / (capacity || 1);
  return URGENCY[state] + (state === "running_out" ? Math.min(9, Math.floor(left * 10)) / 10 : 0);
}

/** @param {Budget} budget */
function name(budget) {
  const { capacity, unit, kind, window_seconds: window } = budget;
  let allowance = `${amount(capacity)} at once`;
  if (window !== null) {
    const per = PERIODS[window] ?? (kind === "quota" ? "month" : duration(window));
    allowance = `${counted(capacity, unit)} per ${per}`;
    if (kind === "bucket")
      allowance = `${counted(capacity, unit)}, refilled in ${duration(window)}`;
  }
  if (budget.origin === "open") allowance = "no amount is known";
  return stack(
    [...scopeLinks(budget.provider, budget.scope), " · ", make("strong", budget.limit)],
    [
      `${allowance} · ${budget.own_budget ? "our own budget" : "provider's limit"} `,
      badge(budget.origin, "plain"),
      " ",
      !budget.enforce && badge("not enforced", "plain"),
    ],
  );
}

/** Our count as a bar, and the provider's count as a mark on it. @param {Budget} budget */
function left(budget) {
  const { capacity, origin, used, remaining, observed_remaining: observed } = budget;
  if (origin === "open") return make("span.quiet", "Not limited");
  const share = (/** @type {number} */ part) => `${Math.min(100, (100 * part) / (capacity || 1))}%`;
  const mark = observed !== null && { x1: share(observed), x2: share(observed), y1: 0, y2: 12 };
  const bar = [
    make("rect.track", [], { y: 3, width: "100%", height: 6, rx: 3 }),
    make("rect.fill", [], { y: 3, width: share(remaining), height: 6, rx: 3 }),
    mark && make("line", [], mark),
  ];
  return make("div", [
    make("div.counts", [
      make("span", [make("strong", amount(remaining)), make("span.quiet", " by our count")]),
      observed !== null &&
        make("span", [make("strong", amount(observed)), make("span.quiet", " by theirs")]),
    ]),
    make(`svg.meter.${tone(budget)}`, bar, { "aria-hidden": "true" }),
    make("div.quiet", `${amount(used)} used`),
  ]);
}

/** Spend in each step, under a line at the pace that the limit can keep up. @param {Budget} budget */
function plot(budget) {
  const { recent, capacity, window_seconds: window, unit, pace_per_second: pace } = budget;
  if (budget.origin === "open") return make("span.quiet", "");
  if (!recent || window === null) return make("span.quiet", window === null ? "" : "None recorded");
  const { steps, step_seconds: step } = recent;
  const allowed = (capacity * step) / window;
  const top = Math.max(allowed, ...steps) * 1.08 || 1;
  const y = (/** @type {number} */ value) => PLOT_HEIGHT * (1 - value / top);
  const bars = steps.map((value, index) =>
    value > 0
      ? `M${index} ${PLOT_HEIGHT}V${Math.min(y(value), PLOT_HEIGHT - 1)}h.8V${PLOT_HEIGHT}z`
      : "",
  );
  const [per, seconds] = step < 60 ? ["s", 1] : ["min", 60];
  const [now, even] = [pace, allowed / step].map((rate) => roughly(rate * seconds));
  const span = duration(step * steps.length);
  const drawing = [
    make("path", [], { d: bars.join("") }),
    make("line", [], { x1: 0, x2: steps.length, y1: y(allowed), y2: y(allowed) }),
  ];
  return stack(
    make(`svg.plot.${tone(budget)}`, drawing, {
      viewBox: `0 0 ${steps.length} ${PLOT_HEIGHT}`,
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": `Spend of ${unit} in the last ${span}`,
    }),
    make("div.counts", [make("span", `last ${span}`), make("span", `${now} of ${even}/${per}`)]),
  );
}

/** @param {Budget} budget */
function forecast(budget) {
  const { kind, origin, paused, unit, held_cost: held, reset_seconds: reset } = budget;
  if (origin === "open" && !paused) return badge("Open", "plain");
  const when = `${kind === "quota" ? "resets" : "all back"} in ${duration(reset)}`;
  const isPausedToo = paused && budget.state !== "at_limit";
  return stack(
    [
      badge(outlook(budget), tone(budget)),
      isPausedToo && " ",
      isPausedToo && badge("Paused", "warning"),
    ],
    [reset > 0 && when, held !== null && make("div", `holds back calls of ${counted(held, unit)}`)],
  );
}

/** @param {Budget} budget */
function outlook({ state, kind, paused, too_early: isTooEarly, runs_out_seconds: lasts }) {
  if (state === "spent") return "Spent";
  if (state === "running_out") return `Runs out in ${duration(lasts ?? 0)}`;
  if (paused) return "Paused";
  if (state === "at_limit") return "At its limit";
  if (isTooEarly) return "Too early to tell";
  return kind === "quota" && lasts !== null ? "Lasts until reset" : "Has room";
}

/** @param {CallerSpend} spend */
function spender({ caller, pace_per_second: pace }) {
  return make("div.counts", [
    make("span", callerLink(caller)),
    make("span.quiet", pace > 0 ? `${roughly(pace * 60)}/min` : "idle"),
  ]);
}
