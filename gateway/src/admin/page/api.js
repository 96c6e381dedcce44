// Several gateways may share one origin behind a reverse proxy, each under its own path.
const TOKEN = `outpace-token ${location.pathname}`;
const TIMEOUT_MS = 30_000;

/** The gateway replied with an error status. */
export class ApiError extends Error {
  /** @param {number} status @param {string} detail */
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

/** @param {string} token */
export function useToken(token) {
  sessionStorage.setItem(TOKEN, token);
}

export function hasToken() {
  return sessionStorage.getItem(TOKEN) !== null;
}

export function dropToken() {
  sessionStorage.removeItem(TOKEN);
}

/**
 * Sends a GET, or a POST if there is a `request` body.
 * @template Reply
 * @param {string} path
 * @param {object} [request]
 * @returns {Promise<Reply>}
 */
export async function callApi(path, request) {
  return (await send(path, request)).json();
}

/** Saves the reply as a file. A plain link could not send the token. @param {string} path @param {string} name */
export async function download(path, name) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(await (await send(path)).blob());
  link.download = name;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), TIMEOUT_MS);
}

/** @param {unknown} error */
export function errorText(error) {
  return error instanceof ApiError ? error.message : "the gateway does not answer";
}

/**
 * Paths are relative, so the page also works under a reverse proxy's prefix.
 * @param {string} path
 * @param {object} [request]
 */
async function send(path, request) {
  // `fetch` takes one character for each byte of a header, and the gateway reads those as UTF-8.
  const bytes = new TextEncoder().encode(sessionStorage.getItem(TOKEN) ?? "");
  const token = Array.from(bytes, (byte) => String.fromCharCode(byte)).join("");
  const reply = await fetch(`v1/${path}`, {
    headers: token ? { authorization: `Bearer ${token}` } : {},
    signal: AbortSignal.timeout(TIMEOUT_MS),
    ...(request && { method: "POST", body: JSON.stringify(request) }),
  });
  if (!reply.ok) throw new ApiError(reply.status, (await reply.json()).detail);
  return reply;
}
