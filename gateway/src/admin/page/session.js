// Signing in and out.

import { dropToken, hasToken, useToken } from "./api.js";
import { closeDialog } from "./dialog.js";
import { find } from "./dom.js";

/** No header can carry a control character, and a token of this length is a slip of the clipboard. */
const SENDABLE = /^[^\p{Cc}]{1,4096}$/u;

const form = find("login", HTMLFormElement);
const token = find("token", HTMLInputElement);
const failure = find("login-error", HTMLElement);
const signOut = find("sign-out", HTMLElement);

/** @param {() => void} refresh */
export function startSession(refresh) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const text = token.value.trim();
    form.reset();
    failure.textContent = "";
    if (!SENDABLE.test(text)) {
      failure.textContent = "That is no token: it has a control character, or is far too long.";
      return;
    }
    useToken(text);
    refresh();
  });
  signOut.addEventListener("click", () => {
    dropToken();
    // This also removes from the page all that the token gave access to.
    location.reload();
  });
}

export function showSignedIn() {
  show(true);
  // A hidden field keeps the focus until the next frame, and would swallow keys.
  token.blur();
}

export function askForToken() {
  closeDialog();
  show(false);
  if (hasToken()) failure.textContent = "That token was refused.";
  dropToken();
  token.focus();
}

/** @param {boolean} isSignedIn */
function show(isSignedIn) {
  for (const id of ["main", "views", "controls"]) find(id, HTMLElement).hidden = !isSignedIn;
  signOut.hidden = !(isSignedIn && hasToken());
  form.hidden = isSignedIn;
}
