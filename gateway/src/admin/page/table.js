import { make, update } from "./dom.js";

/** A table whose rows keep their elements, and so the focus, from one update to the next. */
export class Table {
  #head = make("tr");
  #body = make("tbody");
  /** @type {Map<string, Element>} */
  #rows = new Map();
  element = make("table", [make("thead", this.#head), this.#body], { hidden: "" });

  /**
   * @param {string[]} columns A heading that ends in `#` marks a column of numbers.
   * @param {[key: string, cells: Child[]][]} rows
   */
  show(columns, rows) {
    const old = this.#rows;
    update(
      this.#head,
      columns.map((column) => cell("th", column, label(column))),
    );
    this.#rows = new Map();
    for (const [key, cells] of rows) {
      const element = old.get(key) ?? make("tr");
      update(
        element,
        columns.map((column, index) => cell("td", column, cells[index] ?? "")),
      );
      this.#rows.set(key, element);
    }
    for (const [key, element] of old) if (!this.#rows.has(key)) element.remove();
    [...this.#rows.values()].forEach((element, index) => {
      const present = this.#body.children[index] ?? null;
      if (present !== element) this.#body.insertBefore(element, present);
    });
    this.element.toggleAttribute("hidden", rows.length === 0);
  }
}

/** @param {string} column */
function label(column) {
  return column.replace(/#$/, "");
}

/** @param {string} tag @param {string} column @param {Child} content */
function cell(tag, column, content) {
  const name = column.endsWith("#") ? `${tag}.number` : tag;
  return make(name, content, tag === "th" ? { scope: "col" } : { "data-label": label(column) });
}
