// Back and Forward return to where the page and its `.scroll` boxes were. The browser cannot do that
// alone, since the rows arrive after the step.

import { current } from "./route.js";

const RESTORE_MS_MAX = 10_000;

// By history entry: a Map from a box's name to a function that gives its offset.
const offsets = new Map();
let entry;
let subject;
let restoring;

export const isRestoringScroll = () => restoring !== undefined && !restoring.aborted;

// Brings an element into view in its scrolling box, and with `onPage` in the window too.
export function reveal(element, box, { onPage }) {
  if (isRestoringScroll()) return;
  const [inner, outer] = [element, box].map((each) => each.getBoundingClientRect());
  const shownHeight = Math.min(inner.height, outer.height / 2);
  if (inner.top < outer.top || inner.top + shownHeight > outer.bottom) {
    box.scrollTop += inner.top - outer.top - outer.height / 4;
  }
  const { top } = element.getBoundingClientRect();
  if (onPage && (top < 0 || top + shownHeight > innerHeight)) scrollBy(0, top - innerHeight / 3);
}

export function keepScroll() {
  history.scrollRestoration = "manual";
  arrive();
  addEventListener("hashchange", arrive);
  addEventListener("scroll", remember, { capture: true, passive: true });
  // A scroll event comes a frame late, and so may come after a click that leaves the page.
  addEventListener("click", remember, { capture: true });
}

// A box is named by its card and its place in that card.
function boxes() {
  const found = new Map([["page", document.scrollingElement]]);
  for (const box of document.querySelectorAll(".scroll")) {
    let name = box.closest("[aria-label]")?.ariaLabel ?? "";
    while (found.has(name)) name += "+";
    found.set(name, box);
  }
  return found;
}

const cardNamed = (name) => [...document.querySelectorAll("section")].find((each) => each.ariaLabel === name);

// A clicked card returns to its place in the window, since those above it may not have loaded yet.
function pageOffset(clicked) {
  const [offset, name] = [scrollY, clicked?.ariaLabel];
  if (!offset || !name || cardNamed(name) !== clicked) return () => offset;
  const { top } = clicked.getBoundingClientRect();
  return () => {
    const card = cardNamed(name);
    return card ? Math.max(0, scrollY + card.getBoundingClientRect().top - top) : offset;
  };
}

function remember({ type, target }) {
  if (isRestoringScroll() || history.state?.entry !== entry) return;
  const scrolled = new Map();
  for (const [name, { scrollTop }] of boxes()) if (scrollTop) scrolled.set(name, () => scrollTop);
  offsets.set(entry, scrolled.set("page", pageOffset(type === "click" ? target.closest("section") : null)));
}

function arrive() {
  const { page, params } = current();
  const earlier = subject;
  subject = JSON.stringify([page, params.id]);
  entry = history.state?.entry ?? Math.random();
  history.replaceState({ ...history.state, entry }, "");
  restoring = undefined;
  if (offsets.has(entry)) restore(offsets.get(entry));
  else if (subject !== earlier) scrollTo(0, 0);
}

// Tries in each frame until the page has grown enough, or the user takes over.
function restore(scrolled) {
  const stop = new AbortController();
  const signal = AbortSignal.any([stop.signal, AbortSignal.timeout(RESTORE_MS_MAX)]);
  restoring = signal;
  for (const name of ["wheel", "pointerdown", "keydown"])
    addEventListener(name, () => stop.abort(), { signal });

  requestAnimationFrame(function attempt() {
    if (signal.aborted || restoring !== signal) return;
    const found = boxes();
    const wanted = [...scrolled].map(([name, offset]) => [name, offset()]);
    for (const [name, top] of wanted) found.get(name)?.scrollTo({ top });
    const reached = wanted.every(([name, top]) => Math.abs(found.get(name)?.scrollTop - top) < 1);
    if (reached && !document.querySelector(".loading")) stop.abort();
    else requestAnimationFrame(attempt);
  });
}
