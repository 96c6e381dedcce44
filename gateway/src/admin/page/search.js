// The filter, and finding an account by its API key.
//
// People paste keys into the filter. So its text is first sent in the body of a look-up, and goes into
// addresses and queries only if it is no key.

import { ApiError, callApi, errorText } from "./api.js";
import { ask, field } from "./dialog.js";
import { find } from "./dom.js";
import { address, currentView } from "./view.js";

const DELAY_MS = 150;
/** A long word with a digit in it, perhaps after a header's name and a scheme. */
const LIKE_A_KEY = /(^|\s)(?=\S*\d)[\w+=~-][\w.+/=~-]{19,}(\s|$)/;
const UNUSED = "no account has used that key lately";

const input = find("filter", HTMLInputElement);
const note = find("search-note", HTMLElement);

/** @param {() => void} refresh */
export function startSearch(refresh) {
  let timer = 0;
  input.addEventListener("input", () => {
    clearTimeout(timer);
    timer = setTimeout(() => search(input.value, refresh), DELAY_MS);
  });
  document.addEventListener("keydown", (event) => {
    if (
      event.key === "/" &&
      !(event.target instanceof Element && event.target.closest("input, dialog"))
    ) {
      event.preventDefault();
      input.focus();
    }
  });
  find("by-key", HTMLElement).addEventListener("click", askForKey);
  addEventListener("hashchange", showFilter);
  showFilter();
}

function showFilter() {
  input.value = currentView().filter ?? "";
  note.textContent = "";
}

/** @param {string} text @param {() => void} refresh */
async function search(text, refresh) {
  try {
    const found = text.trim() ? await lookUp(text) : null;
    if (input.value !== text) return;
    note.textContent = "";
    if (found && openAccount(found)) return;
    if (
      found &&
      !found.is_name &&
      LIKE_A_KEY.test(text) &&
      !/^(account|caller|group)=/.test(text)
    ) {
      note.textContent = `That looks like an API key, and ${UNUSED}.`;
      return;
    }
    // Usage and the suggestion have no filter, so a search leads back to the lists.
    history.replaceState(null, "", address({ ...currentView(), view: "", filter: text }));
    refresh();
  } catch (error) {
    note.textContent = `Cannot search: ${errorText(error)}.`;
  }
}

function askForKey() {
  const key = field("API key", { type: "password", required: true });
  ask({
    title: "Find an account by its key",
    note: "The key is not kept, and goes into no address or log.",
    fields: [key.element],
    verb: "Find",
    async act() {
      if (!openAccount(await lookUp(key.input.value))) throw new ApiError(404, UNUSED);
    },
  });
}

/** @param {string} text @returns {Promise<FoundAccounts>} */
function lookUp(text) {
  return callApi("accounts/look-up", { key: text.replace(/^\s*[\w-]+:\s+/, "") });
}

/** Returns whether there was one. @param {FoundAccounts} found */
function openAccount({ accounts }) {
  const [first, ...others] = accounts.filter((account) => account.in_use);
  if (!first) return false;
  const isEverywhere =
    others.length > 0 && others.every(({ account }) => account === first.account);
  input.value = "";
  location.hash = address({ provider: isEverywhere ? "" : first.provider, account: first.account });
  return true;
}
