// Keeps the reader's place in the box of steps while steps arrive above and below.

import { useLayoutEffect, useRef } from "../../lib/preact.js";

const END_PIXELS = 24;
const MARGIN_PIXELS = 48;

export const isAtEnd = (box) => !box || box.scrollHeight - box.scrollTop - box.clientHeight < END_PIXELS;

// `box` is a ref. `chosen` is the version of the step to bring into view, or undefined while there is none.
// A reader who is at the end stays there if `followsEnd`. Returns a function that goes to the end.
export function usePlace(box, chosen, followsEnd) {
  const shown = useRef();
  const wantsEnd = useRef(false);
  // This runs before the page is drawn anew, and the effect runs after.
  const wasAtEnd = isAtEnd(box.current);
  const anchor = box.current && topStep(box.current);
  const anchorOffset = anchor && offsetOf(anchor, box.current);

  useLayoutEffect(() => {
    const element = box.current;
    if (!element) return;
    const step = chosen !== shown.current && element.querySelector(`[data-version="${chosen}"]`);
    const toEnd = followsEnd && (wasAtEnd || wantsEnd.current || !anchor?.isConnected);
    shown.current = chosen;
    if (followsEnd) wantsEnd.current = false;
    if (toEnd) element.scrollTop = element.scrollHeight;
    else if (step && !(anchor?.isConnected && isInView(step, element))) {
      element.scrollTop += offsetOf(step, element) - MARGIN_PIXELS;
    } else if (anchor?.isConnected) {
      const moved = offsetOf(anchor, element) - anchorOffset;
      if (moved) element.scrollTop += moved;
    }
  });

  return () => {
    wantsEnd.current = !followsEnd;
    box.current?.scrollTo({ top: box.current.scrollHeight });
  };
}

const offsetOf = (step, box) => step.getBoundingClientRect().top - box.getBoundingClientRect().top;

const topStep = (box) =>
  [...box.querySelectorAll("[data-version]")].find((step) => offsetOf(step, box) + step.offsetHeight > 0);

function isInView(step, box) {
  const top = offsetOf(step, box);
  return top < box.clientHeight - END_PIXELS && top + step.offsetHeight > END_PIXELS;
}
