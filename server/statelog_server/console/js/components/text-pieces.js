// Two texts as one list of pieces. Each piece is {kind, text}, and its kind is same, removed or added.
//
// Lines are matched first, and then the words within the lines that changed. Where matching would take
// too long, a stretch is given as removed and added whole: less exact, and still true.

import "../../vendor/jsdiff.js";

const { diffLines, diffWordsWithSpace } = globalThis.Diff;

const BUDGET_MS = 700;
// Texts that share less than this read better one after the other than interleaved.
const SHARED_MIN = 0.25;
// How far back from a difference to look for the start of its line or word.
const BOUNDARY_MAX = 200;

export function textPieces(before, after) {
  const deadline = Date.now() + BUDGET_MS;
  const start = sharedStart(before, after);
  const end = sharedEnd(before.slice(start), after.slice(start));
  const middle = (text) => text.slice(start, text.length - end);
  const lines = matched(diffLines, middle(before), middle(after), deadline);
  const words = stretches(lines).flatMap(({ same, removed, added }) => [
    { kind: "same", text: same },
    ...byWords(removed, added, deadline),
  ]);
  const all = [
    { kind: "same", text: before.slice(0, start) },
    ...words,
    { kind: "same", text: before.slice(before.length - end) },
  ];
  return stretches(all).flatMap(({ same, removed, added }) =>
    [{ kind: "same", text: same }, ...whole(removed, added)].filter((piece) => piece.text),
  );
}

const whole = (before, after) => [
  { kind: "removed", text: before },
  { kind: "added", text: after },
];

function matched(diff, before, after, deadline) {
  const timeout = deadline - Date.now();
  const parts = before && after && timeout > 0 && diff(before, after, { timeout });
  if (!parts) return whole(before, after);
  return parts.map(({ added, removed, value }) => ({
    kind: added ? "added" : removed ? "removed" : "same",
    text: value,
  }));
}

function byWords(before, after, deadline) {
  const pieces = matched(diffWordsWithSpace, before, after, deadline);
  // A space between two changed words belongs to the change.
  const joined = pieces.flatMap((piece, at) =>
    piece.kind === "same" && piece.text === " " && 0 < at && at < pieces.length - 1
      ? whole(" ", " ")
      : [piece],
  );
  const shared = joined.reduce((sum, { kind, text }) => sum + (kind === "same" ? text.length : 0), 0);
  return shared >= SHARED_MIN * Math.min(before.length, after.length) ? joined : whole(before, after);
}

// Groups pieces into unchanged text, each with the change that follows it.
function stretches(pieces) {
  const found = [{ same: "", removed: "", added: "" }];
  for (const { kind, text } of pieces) {
    const last = found.at(-1);
    if (kind === "same" && text && (last.removed || last.added)) {
      found.push({ same: text, removed: "", added: "" });
    } else last[kind] += text;
  }
  return found;
}

// The length of what both texts start with, up to a line's start or else a word's.
function sharedStart(before, after) {
  const most = Math.min(before.length, after.length);
  let length = 0;
  while (length < most && before.charCodeAt(length) === after.charCodeAt(length)) length += 1;
  const from = Math.max(0, length - BOUNDARY_MAX);
  const near = before.slice(from, length);
  const boundary = near.includes("\n") ? near.lastIndexOf("\n") : near.lastIndexOf(" ");
  return wholeCharacter(before, from + boundary + 1);
}

// The length of what both texts end with, from a line's end or else a word's.
function sharedEnd(before, after) {
  const most = Math.min(before.length, after.length);
  const back = (text, count) => text.charCodeAt(text.length - 1 - count);
  let length = 0;
  while (length < most && back(before, length) === back(after, length)) length += 1;
  const near = before.slice(before.length - length, before.length - length + BOUNDARY_MAX);
  const boundary = near.includes("\n") ? near.indexOf("\n") + 1 : near.indexOf(" ");
  const from = before.length - length + (boundary < 0 ? near.length : boundary);
  return before.length - (splitsCharacter(before, from) ? from + 1 : from);
}

const splitsCharacter = (text, at) => at > 0 && text.codePointAt(at - 1) > 0xffff;

// The offset, or the one before it where it would cut an emoji in two.
export const wholeCharacter = (text, at) => (splitsCharacter(text, at) ? at - 1 : at);
