import { callApi, errorText } from "./api.js";
import { button, card, make } from "./dom.js";

/** The policy that `outpace suggest` prints. @implements {Panel} */
export class Suggestion {
  #text = make("pre", [], { tabindex: 0, role: "group", "aria-label": "The policy's text" });
  #note = make("p.note", [], { role: "status" });
  #copy = button("Copy", "Copy the policy", () => {
    getSelection()?.selectAllChildren(this.#text);
    // The newer clipboard API is missing from a page that is served without TLS.
    this.#note.textContent = document.execCommand("copy")
      ? "Copied."
      : "It is selected. Copy it with the keyboard.";
  });
  element = card(
    "suggestion",
    "Suggested policy",
    [make("div.actions", this.#copy)],
    [this.#note, this.#text],
  );

  /** It is not refreshed by itself, so that it holds still while it is read. @param {Context} context */
  async load({ isUrgent }) {
    if (!isUrgent && this.#text.textContent) return;
    try {
      this.#text.textContent = /** @type {{ policy: string }} */ (
        await callApi("suggestion")
      ).policy;
      this.#note.textContent =
        "This is the present policy, with the limits and the hosts that this node has found. Read it before you use it.";
    } catch (error) {
      this.#text.textContent = "";
      this.#note.textContent = `Cannot be shown: ${errorText(error)}.`;
    }
    this.#copy.toggleAttribute("hidden", !this.#text.textContent);
  }
}
