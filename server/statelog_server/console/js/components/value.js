// Logged values, and the change from one to another. Whatever is cut short can be opened.

import { counted } from "../lib/format.js";
import { isContainer, spelled, tagged } from "../lib/json.js";
import { html, useMemo, useState } from "../lib/preact.js";
import { TextDiff } from "./text-diff.js";

const CHARACTERS_SHOWN = 400;
const OPENED_AT_ONCE = 50_000;
// Two values that are no longer than this are easier to compare whole.
const SHORT_LENGTH_MAX = 60;

// `Tag` is the element around the text.
export function Value({ value, Tag = "code" }) {
  const text = useMemo(() => oneText(value), [value]);
  return html`<${LongText} text=${text} Tag=${Tag} /><${TypeName} value=${value} />`;
}

export function LongText({ text, Tag = "span", shown = CHARACTERS_SHOWN }) {
  const [length, setLength] = useState(shown);
  const rest = text.length - length;
  return html`
    <${Tag} class="value">${text.slice(0, length)}<//>
    ${
      rest > 0 &&
      html`${" "}<button type="button" class="plain accent" onClick=${() => setLength(length + OPENED_AT_ONCE)}>
        ${counted(rest, "more character")}…
      </button>`
    }
  `;
}

// Says that 1.50 is a Decimal, or [1, 2] a tuple.
export function TypeName({ value }) {
  const type = tagged(value)?.type;
  return type && type !== "masked" ? html`<span class="type-name">${type}</span>` : null;
}

// Either side is undefined where there was no value.
export function ValueChange({ before, after }) {
  const texts = useMemo(() => comparable(before, after), [before, after]);
  if (texts) return html`<${TextDiff} before=${texts[0]} after=${texts[1]} />`;
  return html`
    <div>
      ${before !== undefined && html`<${Value} value=${before} Tag="del" />`}
      ${before !== undefined && after !== undefined && " → "}
      ${after !== undefined && html`<${Value} value=${after} Tag="ins" />`}
    </div>
  `;
}

// Line breaks in a text are shown as such.
const oneText = (value) => (typeof value === "string" ? `"${value}"` : spelled(value));

// Two long texts, or two long containers as text. Otherwise undefined.
function comparable(...sides) {
  const areTexts = sides.every((side) => typeof side === "string");
  if (!areTexts && !sides.every(isContainer)) return undefined;
  const texts = areTexts ? sides : sides.map((side) => spelled(side, ""));
  const isLong = texts.some((text) => text.length > SHORT_LENGTH_MAX);
  return isLong && texts[0] !== texts[1] ? texts : undefined;
}
