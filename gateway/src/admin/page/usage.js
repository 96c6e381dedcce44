// Who used what, and when, from the history of usage.

import { actions, pauseButton } from "./actions.js";
import { callApi, download, errorText } from "./api.js";
import { button, card, make, select, update } from "./dom.js";
import { amount, duration } from "./format.js";
import { Table } from "./table.js";
import { SERIES, usagePlot } from "./usage_plot.js";
import { address, link, subjectOf } from "./view.js";

const ROWS = 100;
/** A report is slow to make, and changes slowly. */
const REFRESH_MS = 30_000;
const HOUR_MS = 3_600_000;
/** @type {[string, string][]} */
const PERIODS = [
  ["24h", "Last 24 hours"],
  ["7d", "Last 7 days"],
  ["30d", "Last 30 days"],
  ["month", "This month"],
  ["last-month", "Last month"],
];

/** @implements {Panel} */
export class UsagePanel {
  #controls = make("div.controls");
  #plot = make("div.usage-plot");
  #table = new Table();
  #note = make("p.note");
  #latest = { question: "", at: 0 };
  #shownControls = "";
  element = card(
    "usage",
    "Usage",
    [],
    [this.#controls, this.#plot, this.#table.element, this.#note],
  );

  /** @param {Context} context */
  async load({ status, view, subject }) {
    const question = JSON.stringify([
      view.view,
      subject,
      view.period,
      view.by,
      view.then_by,
      view.unit,
    ]);
    if (question === this.#latest.question && Date.now() - this.#latest.at < REFRESH_MS) return;
    const request = { question, at: Date.now() };
    this.#latest = request;
    const period = view.period ?? (view.view === "usage" ? "30d" : "24h");
    const first =
      view.by ?? (subject.provider || subject.account || subject.group ? "caller" : "provider");
    const by = [...new Set([first, view.then_by ?? ""].filter(Boolean))];
    const query = { ...span(period), ...subject, by: by.join(",") };
    try {
      const report = await read(query, view.unit, period === "24h" ? "hour" : "day");
      if (this.#latest !== request) return;
      this.#showControls({ ...view, period, by: first, unit: report.unit }, status, report, query);
      this.#show(report, by, subject, status);
    } catch (error) {
      if (this.#latest !== request) return;
      request.at = 0;
      update(this.#plot, []);
      this.#table.show([], []);
      this.#note.textContent = `Cannot be shown: ${errorText(error)}.`;
    }
  }

  /** @param {View} view @param {Status} status @param {Report} report @param {Record<string, string>} query */
  #showControls(view, status, { units }, query) {
    const state = JSON.stringify([view, status.usage_names, units]);
    if (state === this.#shownControls) return;
    this.#shownControls = state;
    const options = (/** @type {string[]} */ all) =>
      all.map((name) => /** @type {[string, string]} */ ([name, name]));
    const selects = Object.entries({
      period: select("Period", PERIODS, view.period),
      by: select("Group by", options(status.usage_names), view.by),
      then_by: select("Then by", [["", "nothing"], ...options(status.usage_names)], view.then_by),
      unit: select("Plot", options(units), view.unit),
    });
    for (const [name, { input }] of selects) {
      input.addEventListener("change", () => {
        location.hash = address({ ...view, [name]: input.value });
      });
    }
    const save = button("Download CSV", "Download CSV", () =>
      download(
        `usage?${new URLSearchParams({ ...query, format: "csv" })}`,
        "outpace-usage.csv",
      ).catch((error) => {
        this.#note.textContent = `Not downloaded: ${errorText(error)}.`;
      }),
    );
    const focused = [...this.#controls.children].findIndex((child) =>
      child.contains(document.activeElement),
    );
    this.#controls.replaceChildren(...selects.map(([, { element }]) => element), save);
    selects[focused]?.[1].input.focus();
  }

  /** @param {Report} report @param {string[]} by @param {Subject} subject @param {Status} status */
  #show(report, by, subject, status) {
    const { usage: rows, total } = report.table;
    const figures = (/** @type {Figures} */ row) => [
      ...report.units.map((unit) => (unit === "usd" ? dollars : amount)(figure(row, unit))),
      duration(row.wait_seconds),
    ];
    /** @param {UsageRow} row @returns {[string, Child[]]} */
    const line = (row) => {
      const names = by.map((name) => String(row[name]));
      const own = subjectOf(
        Object.fromEntries(by.map((name, index) => [name, names[index] ?? ""])),
      );
      const { provider } = { ...subject, ...own };
      const links = by.map((name, index) => {
        const value = names[index] || "none";
        return name in own
          ? link(value, { ...(name === "account" && provider && { provider }), [name]: value })
          : value;
      });
      return [
        JSON.stringify(names),
        [...links, ...figures(row), actions(status, [pauseButton({ ...subject, ...own })])],
      ];
    };
    const columns = [
      ...by,
      ...report.units.map((unit) => `${unit}#`),
      "waited#",
      ...(status.read_only ? [] : ["action#"]),
    ];
    /** @type {[string, Child[]]} */
    const last = [
      "total",
      [make("strong", "Total"), ...by.slice(1).map(() => ""), ...figures(total)],
    ];
    this.#table.show(columns, rows.length ? [...rows.slice(0, ROWS).map(line), last] : []);
    update(this.#plot, rows.length ? usagePlot(report.series, report.times, report.unit) : []);
    this.#note.textContent = [
      rows.length === 0 && "No calls in this period.",
      rows.length > ROWS && `These are the ${ROWS} greatest. The CSV has all.`,
      total.estimated_calls > 0 &&
        `Calls whose figures are partly estimated: ${amount(total.estimated_calls)}.`,
      total.unpriced_calls > 0 &&
        `Calls to a model without a price: ${amount(total.unpriced_calls)}.`,
      "Days and months go by UTC.",
    ]
      .filter(Boolean)
      .join(" ");
  }
}

/** @param {string} period @returns {Record<string, string>} */
function span(period) {
  const now = new Date();
  const month = (/** @type {number} */ back) =>
    new Date(Date.UTC(now.getUTCFullYear(), now.getUTCMonth() - back)).toISOString().slice(0, 7);
  if (period === "month") return { since: month(0) };
  return period === "last-month" ? { since: month(1), until: month(0) } : { since: period };
}

/**
 * Asks for the table, and then for the course of its greatest rows and of all rows together. Asking for the
 * course of every row could take millions of figures.
 * @param {Record<string, string>} query
 * @param {string | undefined} wanted The unit to plot.
 * @param {"hour" | "day"} step
 * @returns {Promise<Report>}
 */
async function read(query, wanted, step) {
  /** @param {Record<string, string>} more @param {string[]} [filters] @returns {Promise<Usage>} */
  const get = (more, filters = []) =>
    callApi(
      `usage?${new URLSearchParams([...Object.entries({ ...query, ...more }), ...filters.map((one) => ["filter", one])])}`,
    );
  const all = await get({ by: step });
  const units = ["calls", ...Object.keys(all.total.units)];
  const unit = [wanted, "usd"].find((name) => name && units.includes(name)) ?? "calls";
  const table = await get({ order: unit, limit: String(ROWS + 1) });
  const name = table.by[0] ?? "";
  const top = [...new Set(table.usage.map((row) => String(row[name])))].slice(0, SERIES - 1);
  const each = top.length
    ? (
        await get(
          { by: `${step},${name}` },
          top.map((value) => `${name}=${value || "none"}`),
        )
      ).usage
    : [];

  const stepMs = step === "hour" ? HOUR_MS : 24 * HOUR_MS;
  const start = Math.floor(Date.parse(all.since) / stepMs) * stepMs;
  const steps = Math.ceil((Math.min(Date.parse(all.until), Date.now()) - start) / stepMs);
  const times = Array.from({ length: steps }, (_, index) => start + index * stepMs);
  const course = (/** @type {UsageRow[]} */ rows) => {
    const byTime = new Map(rows.map((row) => [Date.parse(String(row[step])), figure(row, unit)]));
    return times.map((time) => byTime.get(time) ?? 0);
  };
  const series = top.map((value) => ({
    name: value || "none",
    values: course(each.filter((row) => row[name] === value)),
  }));
  const rest = course(all.usage).map((total, index) =>
    series.reduce((left, { values }) => left - (values[index] ?? 0), total),
  );
  if (top.length === SERIES - 1 && rest.some((value) => value > 1e-9))
    series.push({ name: "all others", values: rest });
  const labels = times.map((time) =>
    new Date(time).toISOString().slice(...(step === "hour" ? [11, 16] : [0, 10])),
  );
  return { table, units, unit, series, times: labels };
}

/** @param {Figures} row @param {string} unit */
function figure(row, unit) {
  return unit === "calls" ? row.calls : (row.units[unit] ?? 0);
}

/** With its cents, and with fractions of a cent while it is small. @param {number} value */
function dollars(value) {
  return value.toLocaleString("en", {
    minimumFractionDigits: 2,
    maximumFractionDigits: value < 1 ? 4 : 2,
  });
}
