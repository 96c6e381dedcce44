// What the page shows is kept in its address, so that a link or a reload shows the same.

import { make } from "./dom.js";
import { pairs, providerName, scopeValue } from "./format.js";

/** The names by which a view picks one thing, as the API's lists take them. */
const SUBJECT = /** @type {const} */ (["provider", "account", "caller", "group"]);

/** @returns {View} */
export function currentView() {
  return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
}

/** The provider, account, caller or group that `view` is about. @param {View} view @returns {Subject} */
export function subjectOf(view) {
  return Object.fromEntries(SUBJECT.flatMap((name) => (view[name] ? [[name, view[name]]] : [])));
}

/** @param {View} view */
export function address(view) {
  return `#${new URLSearchParams(Object.entries(view).filter(([, value]) => value))}`;
}

/** @param {string} text @param {View} view */
export function link(text, view) {
  return make("a", text, { href: address(view) });
}

/** @param {string} provider */
export function providerLink(provider) {
  return provider === "*" ? providerName(provider) : link(provider, { provider });
}

/** @param {string} caller */
export function callerLink(caller) {
  // This name stands for many callers.
  return caller === "other" ? "others" : link(caller, { caller });
}

/** @param {string} provider @param {string} account */
export function accountLink(provider, account) {
  return link(account, provider === "*" ? { account } : { provider, account });
}

/** A provider and a scope, with a link for each thing that has a view. @param {string} provider @param {string} scope */
export function scopeLinks(provider, scope) {
  const parts = pairs(scope).map(([name, value]) => {
    const text = scopeValue(name, value);
    if (value === "*" || value === "none") return text;
    if (name === "account") return accountLink(provider, value);
    return name === "caller" || name === "group" ? link(text, { [name]: value }) : text;
  });
  const rest = parts.length
    ? parts
    : [scope || (provider === "*" ? "all calls" : "whole provider")];
  return [
    make("strong", providerLink(provider)),
    ...rest.flatMap((part, i) => [i ? ", " : " · ", part]),
  ];
}

/** @param {string} provider @param {string} scope @returns {Subject} */
export function subjectOfScope(provider, scope) {
  const known = pairs(scope).filter(([, value]) => value !== "*" && value !== "none");
  return subjectOf({ ...Object.fromEntries(known), provider: provider === "*" ? "" : provider });
}
