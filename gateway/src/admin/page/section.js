import { ApiError, callApi, errorText } from "./api.js";
import { make, update } from "./dom.js";
import { amount } from "./format.js";

/**
 * One of the API's lists, a page at a time.
 * @template Row
 */
export class Section {
  /** The cursors that led to the page that is shown. @type {string[]} */
  #cursors = [];
  /** @type {string | null} */
  #next = null;
  #filter = "";
  /** Counts requests, so that a late reply cannot replace a newer one. */
  #latest = 0;
  /** @type {Map<string, Element>} */
  #rows = new Map();
  #body = make("tbody");
  #count = make("span.quiet");
  #note = make("p.note");
  #back = make("button", "Previous", { type: "button" });
  #forward = make("button", "Next", { type: "button" });
  #pager;
  #table;
  #list;

  /** @param {List<Row>} list @param {() => void} refresh */
  constructor(list, refresh) {
    this.#list = list;
    const headings = list.columns.map((column) => cell("th", column, label(column)));
    this.#table = make("table", [make("thead", make("tr", headings)), this.#body]);
    this.#pager = make("nav", [this.#back, this.#forward], {
      "aria-label": `Pages of ${list.name}`,
    });
    const title = make("h2", list.title, { id: `${list.name}-title`, tabindex: -1 });
    const head = make("div.head", [title, this.#count, this.#pager]);
    this.element = make("section.card", [head, this.#table, this.#note], {
      id: list.name,
      "aria-labelledby": title.id,
    });
    this.#back.addEventListener("click", () => {
      this.#cursors.pop();
      refresh();
    });
    this.#forward.addEventListener("click", () => {
      if (this.#next) this.#cursors.push(this.#next);
      this.#next = null;
      refresh();
    });
  }

  /** @param {string} filter @param {Status} status */
  async load(filter, status) {
    if (filter !== this.#filter) this.#cursors = [];
    this.#filter = filter;
    const { name, path = name, query, empty = "", isUnpaged, order } = this.#list;
    const [cursor, serial] = [this.#cursors.at(-1), ++this.#latest];
    const search = new URLSearchParams({ ...query, q: filter, ...(cursor && { cursor }) });
    try {
      /** @type {{ next: string | null, total?: number } & Record<string, Row[]>} */
      const page = await callApi(`${path}?${search}`);
      if (serial !== this.#latest) return;
      const rows = page[name] ?? [];
      const none = cursor ? "No more." : filter && empty ? "Nothing fits the filter." : empty;
      const isPart = page.total !== undefined && page.total > rows.length;
      this.#next = isUnpaged ? null : page.next;
      this.#count.textContent = isPart ? `${rows.length} of ${amount(page.total ?? 0)}` : "";
      this.#show(order ? rows.sort(order) : rows, status, none);
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      if (serial === this.#latest) this.#show([], status, `Cannot be shown: ${errorText(error)}.`);
    }
  }

  /** @param {Row[]} rows @param {Status} status @param {string} none */
  #show(rows, status, none) {
    const { key, cells, columns } = this.#list;
    const [old, focused] = [this.#rows, document.activeElement];
    const hadFocus = this.#body.contains(focused);
    this.#rows = new Map();
    for (const row of rows) {
      const element = old.get(key(row)) ?? make("tr");
      const own = cells(row, status).map((content, i) => cell("td", columns[i] ?? "", content));
      update(element, own);
      this.#rows.set(key(row), element);
    }
    for (const [name, element] of old) if (!this.#rows.has(name)) element.remove();
    [...this.#rows.values()].forEach((element, index) => {
      const present = this.#body.children[index] ?? null;
      if (present !== element) this.#body.insertBefore(element, present);
    });
    if (hadFocus && focused instanceof HTMLElement && document.activeElement !== focused) {
      const target = focused.isConnected ? focused : this.element.querySelector("h2");
      target?.focus({ preventScroll: true });
    }
    this.element.toggleAttribute("hidden", rows.length === 0 && none === "");
    this.#table.toggleAttribute("hidden", rows.length === 0);
    this.#note.textContent = rows.length === 0 ? none : "";
    this.#pager.toggleAttribute("hidden", !this.#next && this.#cursors.length === 0);
    // The `disabled` attribute would make a button lose the focus, so use `aria-disabled`.
    this.#back.setAttribute("aria-disabled", String(this.#cursors.length === 0));
    this.#forward.setAttribute("aria-disabled", String(!this.#next));
  }
}

/** @param {string} column */
function label(column) {
  return column.replace(/#$/, "");
}

/** @param {string} tag @param {string} column @param {Node | string} content */
function cell(tag, column, content) {
  const name = column.endsWith("#") ? `${tag}.number` : tag;
  return make(name, content, tag === "th" ? { scope: "col" } : { "data-label": label(column) });
}
