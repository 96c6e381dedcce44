// Text only ever enters the page as text nodes and attribute values, never as markup.

/** @typedef {Node | string | false | null} Child */

const SVG = new Set(["svg", "path", "line", "rect"]);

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
 * Gives `parent` these children. An old child that equals the new one is left in place, so that
 * it keeps any focus or selection.
 * @param {Element} parent
 * @param {Element[]} children
 */
export function update(parent, children) {
  children.forEach((child, index) => {
    const old = parent.children[index];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.children.length > children.length) parent.lastElementChild?.remove();
}

/** A line of text, and a fainter one below it. @param {Child | Child[]} main @param {Child | Child[]} more */
export function stack(main, more) {
  return make("div", [make("div", main), make("div.quiet", more)]);
}

/** @param {string} text @param {"good" | "warning" | "bad" | "plain"} tone */
export function badge(text, tone) {
  return make(`span.badge.${tone}`, text);
}
