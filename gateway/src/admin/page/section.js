import { ApiError, callApi, errorText } from "./api.js";
import { card, make } from "./dom.js";
import { amount } from "./format.js";
import { Table } from "./table.js";

/** A search of stored rows goes through this many pages that have no match before it asks the user. */
const EMPTY_PAGES = 20;
/** A list that has been loading for this long is shown as stale. */
const SLOW_MS = 3000;

/**
 * One of the API's lists, a page at a time.
 * @template Row
 * @implements {Panel}
 */
export class Section {
  /** The cursors that led to the page that is shown. @type {string[]} */
  #cursors = [];
  /** @type {string | null} */
  #next = null;
  #filter = "";
  /** The request that is under way, so that a late reply cannot replace a newer one. @type {{ filter: string, cursor?: string } | null} */
  #loading = null;
  #table = new Table();
  #count = make("span.quiet");
  #note = make("p.note");
  #back = make("button", "Previous", { type: "button" });
  #forward = make("button", "Next", { type: "button" });
  #pager;
  #list;

  /** @param {List<Row>} list @param {() => void} refresh */
  constructor(list, refresh) {
    this.#list = list;
    this.#pager = make("nav", [this.#back, this.#forward], {
      "aria-label": `Pages of ${list.title}`,
      hidden: "",
    });
    this.element = card(
      list.id ?? list.name,
      list.title,
      [this.#count, this.#pager],
      [this.#table.element, this.#note],
    );
    this.element.toggleAttribute("hidden", !list.empty);
    this.#note.textContent = "Loading.";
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

  /** @param {Context} context */
  async load(context) {
    const filter = String(new URLSearchParams({ ...context.subject, q: context.words.join(" ") }));
    if (filter !== this.#filter) this.#cursors = [];
    this.#filter = filter;
    const request = { filter, cursor: this.#cursors.at(-1) };
    // A slow list is not asked for again while its reply is on the way.
    if (!context.isUrgent && JSON.stringify(request) === JSON.stringify(this.#loading)) return;
    this.#loading = request;
    const slow = setTimeout(
      () => this.#loading === request && this.element.classList.add("stale"),
      SLOW_MS,
    );
    /** @type {Page<Row>} */
    let page = { rows: [], next: null };
    let none;
    try {
      page =
        this.#list.page?.(context, request.cursor) ?? (await this.#fetch(filter, request.cursor));
      none = this.#noneText(page, context);
    } catch (error) {
      // The alarm at the top says that the gateway is away, and the last rows are still of use.
      none = error instanceof ApiError ? `Cannot be shown: ${errorText(error)}.` : undefined;
    }
    clearTimeout(slow);
    if (this.#loading !== request) return;
    this.#loading = null;
    this.element.classList.toggle("stale", none === undefined);
    if (none !== undefined) this.#show(page, context, none);
  }

  /** @param {string} filter @param {string | undefined} cursor @returns {Promise<Page<Row>>} */
  async #fetch(filter, cursor) {
    const { name, path = name, query, isUnpaged } = this.#list;
    for (let pages = 1; ; pages++) {
      const search = new URLSearchParams({ ...query, ...(cursor && { cursor }) });
      /** @type {{ next: string | null, total?: number } & Record<string, Row[]>} */
      const reply = await callApi(`${path}?${search}&${filter}`);
      const page = {
        rows: reply[name] ?? [],
        next: isUnpaged ? null : reply.next,
        total: reply.total,
      };
      if (page.rows.length > 0 || !page.next || pages === EMPTY_PAGES) return page;
      cursor = page.next;
    }
  }

  /** What to say if `page` has no rows. @param {Page<Row>} page @param {Context} context */
  #noneText(page, { status, words }) {
    if (page.next) return "Nothing fits so far. Next searches further.";
    if (this.#cursors.length > 0) return "No more.";
    if (!this.#list.empty) return "";
    return words.length > 0 ? "Nothing fits the filter." : this.#list.empty(status);
  }

  /** @param {Page<Row>} page @param {Context} context @param {string} none */
  #show({ rows, next, total = 0 }, { status, words }, none) {
    const { key, cells, columns, order } = this.#list;
    const focused = this.element.contains(document.activeElement) ? document.activeElement : null;
    if (order) rows.sort((a, b) => order(a, b, words));
    const shown = status.read_only ? columns.filter((column) => column !== "Action#") : columns;
    this.#table.show(
      shown,
      rows.map((row) => [key(row), cells(row, status)]),
    );
    this.#next = next;
    this.#count.textContent = total > rows.length ? `${rows.length} of ${amount(total)}` : "";
    this.#note.textContent = rows.length === 0 ? none : "";
    this.element.toggleAttribute("hidden", rows.length === 0 && none === "");
    this.#pager.toggleAttribute("hidden", !next && this.#cursors.length === 0);
    // The `disabled` attribute would make a button lose the focus, so use `aria-disabled`.
    this.#back.setAttribute("aria-disabled", String(this.#cursors.length === 0));
    this.#forward.setAttribute("aria-disabled", String(!next));
    if (focused instanceof HTMLElement) this.#keepFocus(focused);
  }

  /** If `focused` has gone, the nearest heading that is left takes its place. @param {HTMLElement} focused */
  #keepFocus(focused) {
    const headings = [...document.querySelectorAll("main section h2")];
    const own = headings.findIndex((heading) => this.element.contains(heading));
    const nearest = [focused, ...headings.slice(own), ...headings.slice(0, own).reverse()];
    const target = nearest.find((element) => element.isConnected && !element.closest("[hidden]"));
    if (target instanceof HTMLElement && target !== document.activeElement)
      target.focus({ preventScroll: true });
  }
}
