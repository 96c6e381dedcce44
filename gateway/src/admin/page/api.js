const TOKEN = "outpace-token";
const TIMEOUT_MS = 30_000;

/** The gateway answered, and said no. */
export class Refusal extends Error {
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
 * Asks the API, with a POST if there is an order. Paths are relative, so the page also works
 * under a reverse proxy's prefix.
 * @template Reply
 * @param {string} path
 * @param {object} [order]
 * @returns {Promise<Reply>}
 */
export async function ask(path, order) {
  // A header holds bytes, and the gateway reads them as UTF-8.
  const token = String.fromCharCode(
    ...new TextEncoder().encode(sessionStorage.getItem(TOKEN) ?? ""),
  );
  const reply = await fetch(`v1/${path}`, {
    headers: token ? { authorization: `Bearer ${token}` } : {},
    signal: AbortSignal.timeout(TIMEOUT_MS),
    ...(order && { method: "POST", body: JSON.stringify(order) }),
  });
  const body = await reply.json();
  if (!reply.ok) throw new Refusal(reply.status, body.detail);
  return body;
}

/** @param {unknown} error */
export function explain(error) {
  return error instanceof Refusal ? error.message : "the gateway does not answer";
}
