// Text only ever enters the page as text nodes and attribute values, never as markup.

import { timeParts } from "./format.js";

/** Clicks on one spot within this time are a double click. */
const DOUBLE_CLICK_MS = 500;
const SVG = new Set(["svg", "path", "line", "rect", "title"]);

/**
 * @param {string} name A tag, then any classes: `span.badge.bad`.
 * @param {Child | Child[]} [children]
 * @param {Record<string, string | number>} [attributes]
 */
export function make(name, children = [], attributes = {}) {
  const [tag = "", ...classes] = name.split(".");
  const element = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, String(value));
  for (const child of [children].flat()) if (child) element.append(child);
  return element;
}

/**
 * @template {Element} Kind
 * @param {string} id
 * @param {new () => Kind} kind
 */
export function find(id, kind) {
  const element = document.getElementById(id);
  if (!(element instanceof kind)) throw new Error(`the page has no #${id}`);
  return element;
}

/**
 * Gives `parent` these children. What has not changed is left in place, so that it keeps any focus or
 * selection while the figures around it change.
 * @param {Element} parent
 * @param {Node[]} children
 */
export function update(parent, children) {
  children.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(child);
    else if (old.isEqualNode(child)) return;
    else if (old instanceof Element && old.cloneNode().isEqualNode(child.cloneNode()))
      update(old, [...child.childNodes]);
    else old.replaceWith(child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild?.remove();
}

/** A card with a heading that can take the focus. @param {string} id @param {string} title @param {Child[]} beside @param {Child[]} body */
export function card(id, title, beside, body) {
  const head = make("div.head", [
    make("h2", title, { id: `${id}-title`, tabindex: -1 }),
    ...beside,
  ]);
  return make("section.card", [head, ...body], { id, "aria-labelledby": `${id}-title` });
}

/** A line of text, and a fainter one below it. @param {Child | Child[]} main @param {Child | Child[]} more */
export function stack(main, more) {
  return make("div", [make("div", main), make("div.quiet", more)]);
}

/** @param {string} text @param {"good" | "warning" | "bad" | "plain"} tone */
export function badge(text, tone) {
  return make(`span.badge.${tone}`, text);
}

/** In a narrow cell the line may break after the date, and nowhere else. @param {string} timestamp */
export function timeElement(timestamp) {
  const parts = timeParts(timestamp).map((part) => make("span", `${part} `));
  return make("time", parts, { datetime: timestamp });
}

/**
 * @param {string} label
 * @param {[value: string, text: string][]} options
 * @param {string} [chosen]
 */
export function select(label, options, chosen) {
  const input = document.createElement("select");
  input.append(...options.map(([value, text]) => new Option(text, value, false, value === chosen)));
  return { input, element: make("label.field", [make("span", label), input]) };
}

/**
 * @param {string} text
 * @param {string} label What it acts on too, since `update` keeps an old button that looks the same.
 * @param {(button: Element) => void} act
 */
export function button(text, label, act) {
  const element = make("button", text, { type: "button", "aria-label": label });
  element.addEventListener("click", () => act(element));
  return element;
}

/**
 * Drops the second click of a double click on any button but a pager's. By then another row's button, or
 * a dialog's, may be under the pointer.
 */
export function ignoreDoubleClicks() {
  /** @type {MouseEvent | undefined} */
  let last;
  const check = (/** @type {MouseEvent} */ event) => {
    const isSameSpot = event.clientX === last?.clientX && event.clientY === last.clientY;
    const isSoon = last && event.timeStamp - last.timeStamp < DOUBLE_CLICK_MS;
    // A click that comes from the keyboard has the `detail` 0.
    const isRepeat = event.detail > 1 || (event.detail === 1 && isSameSpot && isSoon);
    last = event;
    if (isRepeat && event.target instanceof Element && event.target.closest("button:not(nav *)")) {
      event.preventDefault();
      event.stopPropagation();
    }
  };
  document.addEventListener("click", check, { capture: true });
}
