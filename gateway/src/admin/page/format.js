const exact = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const small = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @param {number} value */
export function amount(value) {
  return (value < 100 ? small : value < 1e6 ? exact : compact).format(value);
}

/** At most two units: `0.4s`, `4m 13s`, `3d 2h`. @param {number} seconds */
export function duration(seconds) {
  if (seconds < 1) return `${Math.ceil(Math.max(seconds, 0) * 10) / 10}s`;
  const total = Math.round(seconds);
  const parts = [
    `${Math.floor(total / 86_400)}d`,
    `${Math.floor(total / 3600) % 24}h`,
    `${Math.floor(total / 60) % 60}m`,
    `${total % 60}s`,
  ];
  const isSome = (/** @type {string} */ part) => !part.startsWith("0");
  return parts.slice(parts.findIndex(isSome)).slice(0, 2).filter(isSome).join(" ");
}

/** @param {number} share */
export function percent(share) {
  return share > 0 && share < 0.01 ? "<1%" : `${Math.round(share * 100)}%`;
}

/** In the reader's time zone, with the date unless it is today's. @param {string} timestamp */
export function time(timestamp) {
  const date = new Date(timestamp);
  const isToday = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], { timeStyle: "medium", ...(!isToday && { dateStyle: "medium" }) });
}

/** `account=acme,route=search` as `acme, route search`. @param {string} text */
export function scope(text) {
  if (text === "") return "whole provider";
  const parts = text.split(",").map((pair) => {
    const [name = "", value] = pair.split("=").map(decodeURIComponent);
    if (value === undefined) return name;
    if (value === "*") return `any ${name}`;
    return name === "account" ? value : `${name} ${value}`;
  });
  return parts.join(", ");
}
