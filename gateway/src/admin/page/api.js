const TOKEN = "outpace-token";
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

/**
 * Sends a GET, or a POST if there is a `request` body. Paths are relative, so the page also works
 * under a reverse proxy's prefix.
 * @template Reply
 * @param {string} path
 * @param {object} [request]
 * @returns {Promise<Reply>}
 */
export async function callApi(path, request) {
  // `fetch` takes one character for each byte of a header, and the gateway reads those as UTF-8.
  const token = String.fromCharCode(
    ...new TextEncoder().encode(sessionStorage.getItem(TOKEN) ?? ""),
  );
  const reply = await fetch(`v1/${path}`, {
    headers: token ? { authorization: `Bearer ${token}` } : {},
    signal: AbortSignal.timeout(TIMEOUT_MS),
    ...(request && { method: "POST", body: JSON.stringify(request) }),
  });
  const body = await reply.json();
  if (!reply.ok) throw new ApiError(reply.status, body.detail);
  return body;
}

/** @param {unknown} error */
export function errorText(error) {
  return error instanceof ApiError ? error.message : "the gateway does not answer";
}
