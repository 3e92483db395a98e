// Where the steps of a change lie in the states before and after it.
//
// Each step's path holds at that step alone: once item 0 of a list is removed, item 5 is item 4.

import { isWithin, valueAt } from "../../lib/json.js";

const STEPS_MAX = 500;

// Whether a path may lead through a list, and so name another item at another version.
export const mayShift = (path) => /\/\d+(\/|$)/.test(path);

// The parameters that open a field as it is after a version.
export const fieldAt = ({ version, path }) => ({ version, path, side: mayShift(path) ? "after" : null });

// `inBefore(at)` and `inAfter(at)` give the path of a step in each state, or of a value within that step.
export function placesOf(steps, stateAfter) {
  const shifts = steps.flatMap(({ op, path }, at) => {
    const [, list, index] = (["add", "remove"].includes(op) && path.match(/^(.*)\/(\d+)$/s)) || [];
    const isList = index !== undefined && Array.isArray(valueAt(stateAfter, list));
    return isList ? [{ at, list, index: Number(index), by: op === "add" ? 1 : -1 }] : [];
  });
  const inAfter = (at, path = steps[at].path) =>
    shifts.reduce((moved, shift) => (shift.at > at ? shifted(moved, shift, shift.by) : moved), path);
  const inBefore = (at, path = steps[at].path) =>
    shifts.reduceRight((moved, shift) => (shift.at < at ? shifted(moved, shift, -shift.by) : moved), path);

  // What a Tree takes. A step whose op is `absent` has no value on that side.
  function marks(place, absent) {
    const paths = steps.slice(0, STEPS_MAX).map((_, at) => place(at));
    return {
      marked: paths.filter((path, at) => path !== undefined && steps[at].op !== absent),
      touched: paths.filter((path, at) => path !== undefined && steps[at].op === absent),
    };
  }

  // If the steps took away the value that they name by `path`: where it lay before them.
  function removed(path) {
    const at = steps.findLastIndex((step) => isWithin(path, step.path));
    const isGone = at >= 0 && (steps[at].op === "remove" || valueAt(stateAfter, path) === undefined);
    return isGone && steps[at].op !== "add" ? inBefore(at, path) : undefined;
  }

  // The parameters that choose the field of a step.
  function fieldOf(at) {
    if (at >= STEPS_MAX) return undefined;
    const [path, side] = steps[at].op === "remove" ? [inBefore(at), "before"] : [inAfter(at), "after"];
    return path === undefined ? undefined : { path, side };
  }

  return { before: marks(inBefore, "add"), after: marks(inAfter, "remove"), removed, fieldOf };
}

// A path after an item has entered a list (`by` is 1) or left it. Undefined if it led into the one that left.
function shifted(path, { list, index }, by) {
  if (!path?.startsWith(`${list}/`)) return path;
  const [token, ...rest] = path.slice(list.length + 1).split("/");
  const place = Number(token);
  if (!(place >= index)) return path;
  return by < 0 && place === index ? undefined : [list, place + by, ...rest].join("/");
}
