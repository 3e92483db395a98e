import { useEffect, useState } from "../vendor/preact-htm.js";
import { query } from "./route.js";

// A number that JavaScript would spell differently, such as 1.0 or a large integer.
export class Exact {
  constructor(source) {
    this.source = source;
  }
}

export function parseExactly(text) {
  return JSON.parse(text, (_, value, context) =>
    typeof value === "number" && context && context.source !== String(value) ? new Exact(context.source) : value,
  );
}

export async function request(path, { params = {}, body, signal } = {}) {
  const token = sessionStorage.getItem("token");
  const headers = { ...(token && { Authorization: `Bearer ${token}` }), ...(body && { "Content-Type": "application/json" }) };
  let response;
  try {
    const method = body ? "POST" : "GET";
    response = await fetch(path + query(params), { method, headers, signal, body: body && JSON.stringify(body) });
  } catch {
    throw new Error("The server does not answer. Check that statelog serve is running.");
  }
  if (response.ok) return response;
  if ([401, 403].includes(response.status)) dispatchEvent(new Event("unauthorized"));
  const answer = await response.json().catch(() => null);
  throw new Error(answer?.error?.message ?? `The server answered with status ${response.status}.`);
}

// Loads a route, and again when its parameters change or after `every` seconds. The last answer stays,
// as `stale`, until the next has come. Without a path, nothing is loaded.
export function useApi(path, params = {}, { every, exact, body, settleMs = 0 } = {}) {
  const key = JSON.stringify([path, params, body]);
  const [state, setState] = useState({});
  useEffect(() => {
    if (!path) return setState({ key });
    const stop = new AbortController();
    let timer = setTimeout(load, state.key ? settleMs : 0, true);
    async function load(first) {
      try {
        if (first || !document.hidden) {
          const text = await (await request(path, { params, body, signal: stop.signal })).text();
          if (!stop.signal.aborted) setState({ key, data: exact ? parseExactly(text) : JSON.parse(text) });
        }
      } catch (error) {
        if (!stop.signal.aborted) setState((last) => ({ key, error, data: last.key === key ? last.data : undefined }));
      }
      if (every && !stop.signal.aborted) timer = setTimeout(load, every * 1000);
    }
    return () => (stop.abort(), clearTimeout(timer));
  }, [key, every]);
  return { ...state, stale: state.key !== key };
}
