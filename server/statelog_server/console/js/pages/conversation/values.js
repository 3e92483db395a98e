// Logged texts, values and usage, as the conversation and the comparison show them.

import { wholeCharacter } from "../../components/text-pieces.js";
import { classes, counted, number } from "../../lib/format.js";
import { isContainer, parseExactly, spelled } from "../../lib/json.js";
import { html, useMemo, useState } from "../../lib/preact.js";

const ONE_LINE_MAX = 90;
const FIELDS_MAX = 12;
const HIDDEN_MIN = 100;
// A browser needs seconds to lay out a megabyte.
const OPENED_AT_ONCE = 100_000;

// The start of a text, with a button for the rest.
export function LongText({ text, lines = 14, mono }) {
  const [opened, setOpened] = useState(0);
  const start = text
    .slice(0, lines * 90)
    .split("\n", lines)
    .join("\n").length;
  const end = wholeCharacter(text, start + opened);
  const hidden = text.length - end;
  const button = (label, to) =>
    html`<button type="button" class="unfold" onClick=${() => setOpened(to)}>${label}</button>`;
  const shown =
    hidden < HIDDEN_MIN
      ? [text.trimEnd(), opened > 0 && button("Fold", 0)]
      : [text.slice(0, end), button(counted(hidden, "more character"), opened + OPENED_AT_ONCE)];
  return html`<div class=${classes("long-text", mono && "mono")}>${shown}</div>`;
}

// A call's input or output. A small object is shown as its fields, so that a script in one reads as written.
export function Value({ text }) {
  const value = useMemo(() => containerIn(text), [text]);
  const fields = value && !Array.isArray(value) ? Object.entries(value) : [];
  const shown = (inner) =>
    html`<${LongText} mono lines=${6} text=${typeof inner === "string" && inner ? inner : indented(inner)} />`;
  if (!fields.length || fields.length > FIELDS_MAX) return shown(value ?? text);
  const field = ([name, inner]) => html`<dt>${name}</dt><dd>${shown(inner)}</dd>`;
  return html`<dl class="value-fields mono">${fields.map(field)}</dl>`;
}

function containerIn(text) {
  try {
    return /^[[{]/.test(text) ? parseExactly(text) : undefined;
  } catch {
    return undefined;
  }
}

function indented(value, margin = "") {
  const line = spelled(value);
  if (!isContainer(value) || line.length <= ONE_LINE_MAX) return line;
  const isList = Array.isArray(value);
  const members = Object.entries(value).map(
    ([key, item]) => `${margin}  ${isList ? "" : `${JSON.stringify(key)}: `}${indented(item, `${margin}  `)}`,
  );
  return `${line[0]}\n${members.join(",\n")}\n${margin}${line.at(-1)}`;
}

export function Usage({ usage }) {
  if (!usage) return null;
  const { input_tokens: given, output_tokens: made, cache_read_tokens: cached, cost_usd, seconds } = usage;
  const facts = [
    given !== undefined && `${number(given)} in${cached ? ` (${number(cached)} cached)` : ""}`,
    made !== undefined && `${number(made)} out`,
    cost_usd !== undefined && `$${number(cost_usd)}`,
    seconds !== undefined && (seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${number(seconds)} s`),
  ];
  const title = "Tokens in and out, cost in US dollars, and time";
  return html`<span class="usage faint" title=${title}>${facts.filter(Boolean).join(" · ")}</span>`;
}
