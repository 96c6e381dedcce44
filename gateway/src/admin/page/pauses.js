import { actions, resumeButton } from "./actions.js";
import { badge, make, timeElement } from "./dom.js";
import { duration } from "./format.js";
import { scopeLinks } from "./view.js";

const CAUSES = /** @type {const} */ ({
  operator: ["Operator", "warning", ""],
  held: ["Held", "bad", "The provider's wait could not be read."],
  exhausted: ["Exhausted", "bad", "The provider says that the allowance is used up."],
  throttled: ["Throttled", "warning", "The provider asked us to wait."],
  recovering: ["Recovering", "good", "Calls are coming back, slowly at first."],
});

/** @type {List<Pause>} */
export const pauses = {
  name: "pauses",
  title: "Pauses",
  empty: () => "Nothing is paused.",
  query: { limit: "10" },
  columns: ["Scope", "Cause", "Since", "Ends in#", "Action#"],
  key: ({ provider, scope, cause }) => `${provider} ${scope} ${cause}`,
  cells(pause, status) {
    const [word, tone, note] = CAUSES[pause.cause];
    const isRecovering = pause.cause === "recovering";
    return [
      make("span", scopeLinks(pause.provider, pause.scope)),
      make("span", [
        pause.watched ? badge(`${word}, only watched`, "plain") : badge(word, tone),
        " ",
        pause.reason ?? note,
      ]),
      pause.since ? timeElement(pause.since) : "",
      pause.remaining_seconds === null
        ? make("span.quiet", isRecovering ? "after a probe" : "until resumed")
        : countdown(pause.remaining_seconds),
      isRecovering ? "" : actions(status, [resumeButton(pause)]),
    ];
  },
};

export function startCountdowns() {
  setInterval(() => {
    for (const element of document.querySelectorAll("[data-ends]")) {
      const left = (Number(element.getAttribute("data-ends")) - performance.now()) / 1000;
      element.textContent = duration(Math.ceil(left));
    }
  }, 500);
}

/** @param {number} seconds */
function countdown(seconds) {
  const ends = performance.now() + seconds * 1000;
  return make("strong", duration(Math.ceil(seconds)), { "data-ends": ends, role: "timer" });
}
