// What differs between two texts, word by word. Long stretches are folded, and open at a click.

import { counted } from "../lib/format.js";
import { html, useMemo, useState } from "../lib/preact.js";
import { textPieces, wholeCharacter } from "./text-pieces.js";

const PIECES_SHOWN = 300;
// How much stays in view at each end of a folded stretch: [characters, lines].
const AROUND_CHANGE = [120, 3];
const WITHIN_CHANGE = [600, 12];
const FOLDED_MIN = 80;
// A browser needs seconds to lay out a megabyte, so a fold opens by this much at a time.
const OPENED_AT_ONCE = 50_000;

export function TextDiff({ before, after }) {
  const pieces = useMemo(() => textPieces(before, after), [before, after]);
  const [count, setCount] = useState(PIECES_SHOWN);
  const more = () => setCount(count + 4 * PIECES_SHOWN);
  const shown = pieces
    .slice(0, count)
    .map((piece, at) => html`<${Piece} ...${piece} first=${!at} last=${at === pieces.length - 1} />`);
  const rest = html`<button type="button" class="unfold" onClick=${more}>Further changes</button>`;
  return html`<div class="text-diff mono">${shown}${pieces.length > count && rest}</div>`;
}

function Piece({ kind, text, first, last }) {
  const [opened, setOpened] = useState(0);
  const same = kind === "same";
  const kept = same ? AROUND_CHANGE : WITHIN_CHANGE;
  const head = wholeCharacter(text, (same && first && !last ? 0 : headLength(text, kept)) + opened);
  const tail = wholeCharacter(text, text.length - (same && last ? 0 : tailLength(text, kept)));
  const Tag = { same: "span", removed: "del", added: "ins" }[kind];
  if (tail - head < FOLDED_MIN) return html`<${Tag}>${text}<//>`;
  const label = counted(tail - head, `${same ? "unchanged" : "more"} character`);
  const open = () => setOpened(opened + OPENED_AT_ONCE);
  const fold = html`<button type="button" class="unfold" onClick=${open}>${label}</button>`;
  return html`<${Tag}>${text.slice(0, head)}${fold}${text.slice(tail)}<//>`;
}

const headLength = (text, [characters, lines]) =>
  text.slice(0, characters).split("\n").slice(0, lines).join("\n").length;

const tailLength = (text, [characters, lines]) =>
  text.slice(-characters).split("\n").slice(-lines).join("\n").length;
