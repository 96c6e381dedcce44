// The buttons with which an operator changes something.

import { callApi, errorText } from "./api.js";
import { announceChange, ask, field } from "./dialog.js";
import { button, make, select } from "./dom.js";
import { scopeName } from "./format.js";

const MAX_REASON = 500;
/** In seconds. @type {[string, string][]} */
const DURATIONS = [
  ["", "Until it is resumed"],
  ["300", "5 minutes"],
  ["1800", "30 minutes"],
  ["7200", "2 hours"],
  ["28800", "8 hours"],
  ["86400", "1 day"],
  ["604800", "1 week"],
];

/** The buttons of one row, which a reader does not get. @param {Status} status @param {Child[]} buttons */
export function actions(status, buttons) {
  return status.read_only ? "" : make("div.actions", buttons);
}

/**
 * Offers to pause each thing that a row is about.
 * @param {Subject} subject
 * @param {string[]} [callers] More callers that the row shows.
 */
export function pauseButton(subject, callers = []) {
  const choices = pauseChoices(subject, callers);
  if (!choices[0]) return null;
  const element = button("Pause", `Pause ${choices[0].text}`, () => askToPause(choices));
  // This makes the button differ from an older one that has other choices.
  element.setAttribute("data-choices", JSON.stringify(choices));
  return element;
}

/** @param {Subject} subject @param {string[]} callers */
function pauseChoices({ provider, account, caller, group }, callers) {
  /** @param {string} name @param {string | undefined} value @param {(string | undefined)[]} providers */
  const choices = (name, value, providers) =>
    providers.flatMap((provider) => {
      if (!provider || !value || (name === "caller" && value === "other")) return [];
      const text = `${name} ${value} at ${provider === "*" ? "every provider" : provider}`;
      return [{ provider, scope: `${name}=${encodeURIComponent(value)}`, text }];
    });
  return [
    ...choices("caller", caller, [provider, "*"]),
    ...choices("group", group, [provider, "*"]),
    ...choices("account", account, [provider ?? "*"]),
    ...(provider ? [{ provider, scope: "", text: `all calls to ${provider}` }] : []),
    ...callers
      .filter((one) => one !== caller)
      .flatMap((one) => choices("caller", one, [provider ?? "*"])),
  ];
}

/** @param {{ provider: string, scope: string, text: string }[]} choices */
function askToPause(choices) {
  const what = select(
    "What to pause",
    choices.map(({ text }, index) => [String(index), text]),
  );
  const span = select("For how long", DURATIONS);
  const reason = field("Reason", { required: true, maxLength: MAX_REASON, autofocus: true });
  const warning = make("p.warning", [], { role: "status" });
  const chosen = () => choices[what.input.selectedIndex];
  const warn = async () => {
    const choice = chosen();
    const existing = choice && (await operatorPause(choice).catch(() => undefined));
    if (choice !== chosen()) return;
    warning.textContent = existing
      ? `This replaces a pause whose reason is: ${existing.reason}`
      : "";
  };
  what.input.addEventListener("change", warn);
  warn();
  ask({
    title: "Pause",
    note: "Its calls wait if they can, and otherwise get a 429. Calls in flight go on.",
    fields: [what.element, span.element, reason.element, warning],
    verb: "Pause",
    act: () =>
      callApi("pauses", {
        provider: chosen()?.provider,
        scope: chosen()?.scope,
        reason: reason.input.value,
        seconds: Number(span.input.value) || null,
      }),
  });
}

/** @param {{ provider: string, scope: string }} choice */
async function operatorPause({ provider, scope }) {
  const query = new URLSearchParams({
    ...(provider !== "*" && { provider }),
    q: scope,
    limit: "1000",
  });
  /** @type {{ pauses: Pause[] }} */
  const { pauses } = await callApi(`pauses?${query}`);
  const isIt = (/** @type {Pause} */ pause) =>
    decodeURIComponent(pause.scope) === decodeURIComponent(scope);
  return pauses.find((pause) => pause.cause === "operator" && isIt(pause));
}

/** Ends this one pause, and no other of its scope. @param {Pause} pause */
export function resumeButton({ provider, scope, cause }) {
  const title = `Resume ${scopeName(provider, scope)}`;
  const only = cause === "operator" ? "operator" : "provider";
  const needsForce = cause === "throttled" || cause === "exhausted";
  return button("Resume", `${title} (${cause})`, () => {
    const force = field("End the wait that the provider asked for", {
      type: "checkbox",
      required: true,
    });
    const reason = field("Reason, for the log", { maxLength: MAX_REASON });
    const risk = needsForce
      ? " Calling before its wait is over can make a provider block you for longer."
      : "";
    ask({
      title,
      note: `This ends only the ${only}'s pause. Any other pause stays.${risk}`,
      fields: [needsForce && force.element, reason.element],
      verb: "Resume",
      act: () =>
        callApi("pauses/resume", {
          provider,
          scope,
          only,
          force: needsForce,
          reason: reason.input.value,
        }),
    });
  });
}

/** Forgets the budget's learned amount, or the provider's count of it. @param {Budget} budget */
export function forgetButton({ provider, scope, limit, origin, observed_remaining: observed }) {
  /** @type {[string, string][]} */
  const choices = [];
  if (observed !== null) choices.push(["observed", "What the provider last said was left"]);
  if (origin === "stated" || origin === "inferred")
    choices.push(["learned", `The amount, which was ${origin}`]);
  if (choices.length === 0) return null;
  const title = `Forget ${scopeName(provider, scope)} · ${limit}`;
  return button("Forget", `${title} (${choices.map(([name]) => name).join(" or ")})`, () => {
    const what = select("What to forget", choices);
    ask({
      title,
      note: "Later replies bring a new figure. What the gateway has counted stays counted.",
      fields: [what.element],
      verb: "Forget",
      act: () =>
        callApi("learned/forget", {
          provider,
          scope,
          limit,
          observed: what.input.value === "observed",
        }),
    });
  });
}

/** @param {DeferredCall} call */
export function cancelButton({ reference }) {
  const title = `Cancel the call ${reference}`;
  return button("Cancel", title, () =>
    ask({
      title,
      note: "It will never be sent. This cannot be undone.",
      verb: "Cancel the call",
      act: () => callApi("calls/cancel", { reference }),
    }),
  );
}

/** @param {DeferredCall} call */
export function dismissButton({ reference }) {
  return button("Dismiss", `Dismiss ${reference}`, async (element) => {
    try {
      await callApi("calls/dismiss", { reference });
      announceChange();
    } catch (error) {
      element.textContent = `Not dismissed: ${errorText(error)}`;
    }
  });
}
