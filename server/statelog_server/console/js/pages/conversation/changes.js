// Changes to a state, each with its path and its two values.

import { TextDiff } from "../../components/text-diff.js";
import { counted, cutMiddle } from "../../lib/format.js";
import { html, useState } from "../../lib/preact.js";
import { LongText } from "./values.js";

const SHORT_MAX = 60;
const VERBS = { add: "added", remove: "removed", append: "grew by", trim: "lost" };

// `linkTo(change)` is where its path leads. `verbs` names the ops.
export function StateChanges({ changes, leftOut, linkTo, verbs = VERBS, shown = 4 }) {
  const [isOpen, setOpen] = useState(false);
  const count = isOpen || changes.length === shown + 1 ? changes.length : shown;
  const hidden = changes.length - count;
  const one = (change) => html`
    <div class="state-change">
      <a class="mono" href=${linkTo(change)} title=${change.path}>${cutMiddle(change.path) || "the whole state"}</a>
      <span class="faint"> ${verbs[change.op]} </span>
      <${Values} change=${change} />
    </div>
  `;
  const more = html`
    <button type="button" class="unfold" onClick=${() => setOpen(true)}>${counted(hidden, "more change")}</button>
  `;
  return html`
    ${changes.slice(0, count).map(one)}
    ${hidden > 0 ? more : leftOut > 0 && html`<p class="faint">And ${counted(leftOut, "more change")}.</p>`}
  `;
}

function Values({ change: { old, new: now, is_text: isText } }) {
  const isShort = [old, now].every((text = "") => text.length <= SHORT_MAX && !text.includes("\n"));
  const side = (Tag, text) => {
    if (text === undefined) return null;
    if (isShort) return html`<${Tag}>${isText ? `"${text}"` : text}<//>`;
    return html`<${Tag} class="block"><${LongText} text=${text} lines=${2} /><//>`;
  };
  const hasBoth = old !== undefined && now !== undefined;
  if (hasBoth && !isShort) return html`<${TextDiff} before=${old} after=${now} />`;
  return [side("del", old), hasBoth && " → ", side("ins", now)];
}
