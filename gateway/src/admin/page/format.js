const large = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
const tiny = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** In full, as in `4,999,863` or `12.05`. @param {number} value */
export function amount(value) {
  return (Math.abs(value) < 1 ? tiny : large).format(value);
}

/** To three digits, for a pace or an axis: `12.1K`. @param {number} value */
export function roughly(value) {
  return compact.format(value);
}

/** `2 requests`, `1 request`. @param {number} value @param {string} unit In the plural. */
export function counted(value, unit) {
  return `${amount(value)} ${value === 1 ? unit.replace(/s$/, "") : unit}`;
}

/** @param {number[]} values */
export function sum(values) {
  return values.reduce((total, value) => total + value, 0);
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

/** The date, unless it is today's, and the time of day, in the reader's time zone. @param {string} timestamp */
export function timeParts(timestamp) {
  const date = new Date(timestamp);
  const isToday = date.toDateString() === new Date().toDateString();
  const time = date.toLocaleTimeString([], { timeStyle: "medium" });
  return isToday ? [time] : [`${date.toLocaleDateString([], { dateStyle: "medium" })},`, time];
}

/** The names and values in `account=acme,route=search`. @param {string} scope @returns {[string, string][]} */
export function pairs(scope) {
  return scope.split(",").flatMap((pair) => {
    const [name = "", value] = pair.split("=").map(decodeURIComponent);
    return value === undefined ? [] : [/** @type {[string, string]} */ ([name, value])];
  });
}

/** @param {string} name @param {string} value */
export function scopeValue(name, value) {
  if (value === "*") return `any ${name}`;
  return name === "account" ? value : `${name} ${value}`;
}

/** @param {string} provider */
export function providerName(provider) {
  return provider === "*" ? "All providers" : provider;
}

/** `crm · acme, route search`. @param {string} provider @param {string} scope */
export function scopeName(provider, scope) {
  const values = pairs(scope).map(([name, value]) => scopeValue(name, value));
  return `${providerName(provider)} · ${values.join(", ") || scope || "whole provider"}`;
}
