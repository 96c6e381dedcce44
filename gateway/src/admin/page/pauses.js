import { callApi, errorText } from "./api.js";
import { badge, find, make } from "./dom.js";
import { duration, scope, time } from "./format.js";

const CAUSES = /** @type {const} */ ({
  operator: ["Operator", "warning", ""],
  held: ["Held", "bad", "The provider's wait could not be read."],
  exhausted: ["Exhausted", "bad", "The provider says that the allowance is used up."],
  throttled: ["Throttled", "warning", "The provider asked us to wait."],
  recovering: ["Recovering", "good", "Calls are coming back, slowly at first."],
});

const dialog = find("resume", HTMLDialogElement);
const force = find("resume-force", HTMLInputElement);
const reason = find("resume-reason", HTMLInputElement);
const form = find("resume-form", HTMLFormElement);
const failure = find("resume-error", HTMLElement);

/** @type {List<Pause>} */
export const pauses = {
  name: "pauses",
  title: "Pauses",
  empty: "Nothing is paused.",
  query: { limit: "10" },
  columns: ["Scope", "Cause", "Since", "Ends in#", "Action#"],
  key: ({ provider, scope, cause }) => `${provider} ${scope} ${cause}`,
  cells(pause, status) {
    const [word, tone, note] = CAUSES[pause.cause];
    const isRecovering = pause.cause === "recovering";
    return [
      make("span", [make("strong", pause.provider), ` · ${scope(pause.scope)}`]),
      make("span", [
        pause.watched ? badge(`${word}, only watched`, "plain") : badge(word, tone),
        " ",
        pause.reason ?? note,
      ]),
      pause.since ? time(pause.since) : "",
      pause.remaining_seconds === null
        ? make("span.quiet", isRecovering ? "after a probe" : "until resumed")
        : countdown(pause.remaining_seconds),
      isRecovering || status.read_only ? "" : button(pause),
    ];
  },
};

/** Starts the countdowns, and the dialog that resumes. @param {() => void} refresh */
export function startPauses(refresh) {
  setInterval(() => {
    for (const element of document.querySelectorAll("[data-ends]")) {
      const left = (Number(element.getAttribute("data-ends")) - performance.now()) / 1000;
      element.textContent = duration(Math.ceil(left));
    }
  }, 500);
  find("resume-cancel", HTMLElement).addEventListener("click", () => dialog.close());
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const { provider, scope } = form.dataset;
    try {
      await callApi("pauses/resume", {
        provider,
        scope,
        reason: reason.value,
        force: force.checked,
      });
      dialog.close();
    } catch (error) {
      failure.textContent = `Not resumed: ${errorText(error)}.`;
    }
    refresh();
  });
}

/** @param {number} seconds */
function countdown(seconds) {
  const ends = performance.now() + seconds * 1000;
  return make("strong", duration(Math.ceil(seconds)), { "data-ends": ends, role: "timer" });
}

/** @param {Pause} pause */
function button(pause) {
  const title = `Resume ${pause.provider} · ${scope(pause.scope)}`;
  const element = make("button", "Resume", { type: "button", "aria-label": title });
  element.addEventListener("click", () => {
    const needsForce = pause.cause === "throttled" || pause.cause === "exhausted";
    form.reset();
    Object.assign(form.dataset, { provider: pause.provider, scope: pause.scope });
    force.required = needsForce;
    failure.textContent = "";
    find("resume-force-row", HTMLElement).hidden = !needsForce;
    find("resume-title", HTMLElement).textContent = title;
    find("resume-note", HTMLElement).textContent = needsForce
      ? "Calling before its wait is over can make a provider block you for longer."
      : "A wait that the provider asked for will still be kept.";
    dialog.showModal();
  });
  return element;
}
