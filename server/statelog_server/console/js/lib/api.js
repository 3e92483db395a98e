// Requests to the server. Each has a time limit, since a server that hangs refuses nothing.

import { parseExactly } from "./json.js";
import { query } from "./route.js";
import { token } from "./token.js";

const TIMEOUT_SECONDS = 30;

// `status` is 0 if there was no answer. `facts` is the server's error, with its `code`.
export class ApiError extends Error {
  constructor(message, status = 0, facts = {}) {
    super(message);
    Object.assign(this, { status, facts });
  }

  // Whether the same request may work later.
  get passing() {
    return this.status === 0 || this.status === 429 || this.status >= 500;
  }
}

// The answer's JSON. A request with a `body` is a POST. With `exact`, numbers keep their spelling.
export async function request(path, options = {}) {
  const { params = {}, body, signal, exact, timeoutSeconds = TIMEOUT_SECONDS, secret = token() } = options;
  const limit = AbortSignal.timeout(timeoutSeconds * 1000);
  let response;
  let text;
  try {
    response = await fetch(path + query(params), {
      method: body ? "POST" : "GET",
      headers: {
        ...(secret && { Authorization: `Bearer ${secret}` }),
        ...(body && { "Content-Type": "application/json" }),
      },
      body: body && JSON.stringify(body),
      signal: signal ? AbortSignal.any([signal, limit]) : limit,
      // Otherwise the browser holds a request back until an equal one from another tab has ended.
      cache: "no-store",
    });
    text = await response.text();
  } catch {
    throw new ApiError(
      limit.aborted
        ? `The server has not answered within ${timeoutSeconds} seconds.`
        : "The server does not answer. Check that statelog serve is running.",
    );
  }
  if (!response.ok) throw refusal(response.status, text, secret);
  try {
    return (exact ? parseExactly : JSON.parse)(text || "null");
  } catch {
    throw new ApiError("The answer is not statelog's. If a proxy signs you in, load this page again.");
  }
}

function refusal(status, text, secret) {
  let facts;
  try {
    facts = JSON.parse(text).error;
  } catch {
    // A proxy answers in HTML.
  }
  const error = new ApiError(facts?.message ?? `The server answered with status ${status}.`, status, facts);
  if (status === 401 && secret === token()) dispatchEvent(new CustomEvent("unauthorized", { detail: error }));
  return error;
}
