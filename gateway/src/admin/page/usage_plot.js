import { make } from "./dom.js";
import { amount, roughly, sum } from "./format.js";

/** There is a colour for each of this many series. */
export const SERIES = 6;
const HEIGHT = 100;

/**
 * Stacked bars, one for each of `times`.
 * @param {Series[]} series
 * @param {string[]} times
 * @param {string} unit
 */
export function usagePlot(series, times, unit) {
  const below = (/** @type {number} */ count, /** @type {number} */ at) =>
    sum(series.slice(0, count).map(({ values }) => values[at] ?? 0));
  const top = Math.max(...times.map((_, at) => below(series.length, at))) || 1;
  const bars = series.flatMap(({ name, values }, index) =>
    values.map((value, at) => {
      const size = {
        x: at + 0.1,
        width: 0.8,
        y: HEIGHT * (1 - below(index + 1, at) / top),
        height: (HEIGHT * value) / top,
      };
      return (
        value > 0 &&
        make(`rect.series-${index}`, make("title", `${times[at]}, ${name}: ${amount(value)}`), size)
      );
    }),
  );
  const legend = series.map(({ name }, index) =>
    make("span", [make(`span.swatch.series-${index}`), name]),
  );
  const labels = [times[0], times[Math.floor(times.length / 2)], times.at(-1)];
  return [
    make("div.quiet", `${roughly(top)} ${unit}`),
    make("svg", bars, {
      viewBox: `0 0 ${times.length} ${HEIGHT}`,
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": `Use of ${unit} from ${times[0]} to ${times.at(-1)}`,
    }),
    make(
      "div.counts.quiet",
      labels.map((label) => make("span", label ?? "")),
    ),
    make("div.legend", legend),
  ];
}
