import { badge, make, stack } from "./dom.js";
import { amount, duration, percent, scope } from "./format.js";

const URGENCY = { spent: 0, running_out: 1, at_limit: 2, ok: 2 };
const TONES = /** @type {const} */ ({
  spent: "bad",
  running_out: "warning",
  at_limit: "plain",
  ok: "good",
});
/** @type {Record<number, string>} */
const PERIODS = { 1: "second", 60: "minute", 3600: "hour", 86400: "day", 604800: "week" };
const PLOT_HEIGHT = 40;
const CALLERS_SHOWN = 3;

/** @type {List<Budget>} */
export const budgets = {
  name: "budgets",
  title: "Budgets",
  empty: "The policy has no limits.",
  query: { order: "fullest", limit: "25" },
  columns: ["Budget", "Left", "Recent spend", "Outlook", "Spent by"],
  key,
  // The API sends the fullest budgets. Sort them coarsely, so that rows do not jump at each refresh.
  order: (a, b) => urgency(a) - urgency(b) || key(a).localeCompare(key(b)),
  cells: (budget) => [name(budget), left(budget), plot(budget), forecast(budget), callers(budget)],
};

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
    allowance = `${amount(capacity)} ${unit} per ${per}`;
    if (kind === "bucket")
      allowance = `${amount(capacity)} ${unit}, refilled in ${duration(window)}`;
  }
  if (budget.origin === "open") allowance = "no amount is known";
  return stack(
    [make("strong", budget.provider), ` · ${scope(budget.scope)} · `, make("strong", budget.limit)],
    [
      `${allowance} · ${budget.own_budget ? "our own budget" : "provider's limit"} `,
      badge(budget.origin, "plain"),
      " ",
      !budget.enforce && badge("not enforced", "plain"),
    ],
  );
}

/** Our count as a bar, and the provider's count as a mark on it. @param {Budget} budget */
function left({ capacity, origin, remaining, observed_remaining: observed, state }) {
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
    make(`svg.meter.${TONES[state]}`, bar, { "aria-hidden": "true" }),
  ]);
}

/** Spend in each step, under a line at the pace that the limit can keep up. @param {Budget} budget */
function plot(budget) {
  const { recent, capacity, window_seconds: window, unit, state, pace_per_second: pace } = budget;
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
  const [now, even] = [pace, allowed / step].map((rate) => amount(rate * seconds));
  const span = duration(step * steps.length);
  const drawing = [
    make("path", [], { d: bars.join("") }),
    make("line", [], { x1: 0, x2: steps.length, y1: y(allowed), y2: y(allowed) }),
  ];
  return stack(
    make(`svg.plot.${TONES[state]}`, drawing, {
      viewBox: `0 0 ${steps.length} ${PLOT_HEIGHT}`,
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": `Spend of ${unit} in the last ${span}`,
    }),
    make("div.counts", [make("span", `last ${span}`), make("span", `${now} of ${even}/${per}`)]),
  );
}

/** @param {Budget} budget */
function forecast({ state, kind, origin, runs_out_seconds: lasts, reset_seconds: reset }) {
  if (origin === "open") return badge("Open", "plain");
  const words = {
    spent: "Spent",
    at_limit: "At its limit",
    running_out: `Runs out in ${duration(lasts ?? 0)}`,
    ok: kind === "quota" && lasts !== null ? "Lasts until reset" : "Has room",
  };
  const when = `${kind === "quota" ? "resets" : "all back"} in ${duration(reset)}`;
  return stack(badge(words[state], TONES[state]), reset > 0 && when);
}

/** @param {Budget} budget */
function callers({ recent }) {
  const all = recent?.callers ?? [];
  const total = all.reduce((sum, { spent }) => sum + spent, 0) || 1;
  const lines = all
    .slice(0, CALLERS_SHOWN)
    .map(({ caller, spent }) =>
      make("div.counts", [make("span", caller), make("span.quiet", percent(spent / total))]),
    );
  return make("div.callers", lines);
}
