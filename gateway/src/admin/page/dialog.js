// The dialog in which an operator confirms an action.

import { errorText } from "./api.js";
import { find, make } from "./dom.js";

const dialog = find("dialog", HTMLDialogElement);

/** Asks every part of the page to show what an action has changed. */
export function announceChange() {
  document.dispatchEvent(new Event("outpace:change"));
}

/** @param {Question} question */
export function ask({ title, note, fields = [], verb, act }) {
  const failure = make("p.bad", [], { role: "alert" });
  const cancel = make("button", "Cancel", { type: "button" });
  const confirm = make("button.primary", verb, { type: "submit" });
  const form = make("form", [
    make("h2", title, { id: "dialog-title" }),
    make("p.quiet", note),
    ...fields,
    failure,
    make("div.buttons", [cancel, confirm]),
  ]);
  cancel.addEventListener("click", closeDialog);
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (confirm.ariaDisabled === "true") return;
    confirm.ariaDisabled = "true";
    try {
      await act();
      if (form.isConnected) closeDialog();
    } catch (error) {
      failure.textContent = `That did not work: ${errorText(error)}.`;
    }
    confirm.ariaDisabled = null;
    announceChange();
  });
  dialog.replaceChildren(form);
  dialog.showModal();
}

export function closeDialog() {
  dialog.close();
  dialog.replaceChildren();
}

/** @param {string} label @param {Partial<HTMLInputElement>} [properties] */
export function field(label, properties) {
  const input = Object.assign(document.createElement("input"), {
    autocomplete: "off",
    ...properties,
  });
  const isTick = input.type === "checkbox";
  return {
    input,
    element: isTick
      ? make("label", [input, label])
      : make("label.field", [make("span", label), input]),
  };
}
