// The address holds all that a view shows, so that any view can be shared: #/page?name=value.

import { useLayoutEffect, useState } from "./preact.js";

// Browsers ignore a page that rewrites its address too often, as dragging a slider would.
const WRITES_MAX = 60;
const WRITES_WINDOW_MS = 10_000;
const LATE_WRITE_MS = 300;

const listeners = new Set();
let writes = [];
// An amended address that the browser has yet to be given, and the timer that will give it.
let unwritten;

export function current() {
  const [path, ...rest] = (unwritten?.hash ?? location.hash).slice(1).split("?");
  return { page: path || "/", params: Object.fromEntries(new URLSearchParams(rest.join("?"))) };
}

// Null and undefined are left out. A list repeats its name.
export function query(params) {
  const pairs = Object.entries(params)
    .flatMap(([name, value]) => [value].flat().map((item) => [name, item]))
    .filter(([, value]) => value !== undefined && value !== null);
  return pairs.length ? `?${new URLSearchParams(pairs)}` : "";
}

export const link = (page, params = {}) => `#${page}${query(params)}`;

export const agentLink = (id, version, more) => link("/agent", { id, version, ...more });

// The address of this view with some parameters changed. Null removes one.
export const changed = (params) => link(current().page, { ...current().params, ...params });

// A step that Back undoes.
export function go(hash) {
  write();
  location.hash = hash;
}

// A step that is too small for Back, such as typing or scrubbing.
export function amend(params) {
  const hash = changed(params);
  clearTimeout(unwritten?.timer);
  unwritten = { hash, timer: setTimeout(write, LATE_WRITE_MS) };
  writes = writes.filter((time) => time > Date.now() - WRITES_WINDOW_MS);
  if (writes.length < WRITES_MAX) write();
  notify();
}

export function useRoute() {
  const [route, setRoute] = useState(current);
  useLayoutEffect(() => {
    listeners.add(setRoute);
    return () => listeners.delete(setRoute);
  }, []);
  return route;
}

function write() {
  if (!unwritten) return;
  history.replaceState(history.state, "", unwritten.hash);
  writes.push(Date.now());
  forgetUnwritten();
}

function forgetUnwritten() {
  clearTimeout(unwritten?.timer);
  unwritten = undefined;
}

function notify() {
  for (const listener of listeners) listener(current());
}

addEventListener("click", write, { capture: true });
addEventListener("hashchange", () => {
  forgetUnwritten();
  notify();
});
