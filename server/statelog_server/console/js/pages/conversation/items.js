// The things that are said and done in a step. Each kind of item has its component.

import { AgentLink, Badge } from "../../components/basics.js";
import { TextDiff } from "../../components/text-diff.js";
import { classes, counted, cut } from "../../lib/format.js";
import { html, useState } from "../../lib/preact.js";
import { changed, link } from "../../lib/route.js";
import { LongText, Usage, Value } from "./values.js";

const TONES = {
  succeeded: "good",
  approved: "good",
  failed: "bad",
  refused: "bad",
  rejected: "bad",
  stopped: "bad",
  pending: "warn",
  waiting: "warn",
  unanswered: "warn",
};
const CALL_NAMES = { tool_call: "Tool", approval: "Approval", handoff: "Hand-over", directive: "Directive" };
// What a kind of call names its input and its output.
const PART_NAMES = { approval: ["Asked", "Answer"], directive: ["Order", "Result"] };
const NOTES = {
  crash: "The agent crashed",
  checkpoint: "Checkpoint",
  fork: "Forked",
  migrate: "Migrated",
  erase: "Erased",
  unlogged: "A change could not be logged",
};

export function Item({ item, agentId }) {
  const View = { message: Message, run: Run, edit: Edit, removal: Removal, rollback: Rollback, note: Note };
  return html`<${View[item.kind] ?? Call} item=${item} agentId=${agentId} />`;
}

const versionLink = (version, text) =>
  html`<a class="chooses" href=${changed({ version })}>${text} v${version}</a>`;

const part = (name, content) =>
  content && html`<div class="part"><span class="part-name">${name}</span><div>${content}</div></div>`;

const value = (text) => text && text !== "{}" && html`<${Value} text=${text} />`;

const failure = (text) => text && html`<div class="bad"><${LongText} mono text=${text} lines=${6} /></div>`;

function Message({ item }) {
  const { role = "message", text, reasoning } = item;
  const sender = ["user", "assistant", "system"].includes(role) ? role : "other";
  const isBare = !(text || reasoning || item.attachments || item.error || item.output || item.input);
  const thought = html`
    <div class="reasoning"><span class="part-name">Reasoning</span><${LongText} text=${reasoning} lines=${3} /></div>
  `;
  return html`
    <div class=${classes("item", `from-${sender}`, isBare && "bare", item.error && "failed")}>
      <div class="item-head">
        <strong class="sender">${role}</strong>
        <span class="faint grow">${[item.author, item.name].filter(Boolean).join(" · ")}</span>
        <${Usage} usage=${item.usage} />
      </div>
      ${part("Input", value(item.input))}
      ${reasoning && thought}
      ${text && html`<${LongText} text=${text} lines=${role === "system" ? 3 : 14} />`}
      <${Attachments} attachments=${item.attachments} />
      ${part("The model said", item.output && html`<${LongText} text=${item.output} lines=${6} />`)}
      ${part("Error", failure(item.error))}
    </div>
  `;
}

function Call({ item }) {
  const [input, output] = PART_NAMES[item.kind] ?? ["Input", "Result"];
  const tone = TONES[item.status];
  const hasEndedLater = item.last_version && !["pending", "unanswered"].includes(item.status);
  const agents = item.agents?.map((id) => html`<div><${AgentLink} id=${id} /></div>`);
  return html`
    <div class=${classes("item call", `call-${item.kind}`, tone === "bad" && "failed")}>
      <div class="item-head">
        <span class="faint">${CALL_NAMES[item.kind]}</span>
        <strong class="mono" title=${item.id}>${item.name}</strong>
        ${item.status && html`<${Badge} tone=${tone}>${item.status}<//>`}
        <span class="grow" />
        <${Usage} usage=${item.usage} />
        ${hasEndedLater && html`<span class="usage">${versionLink(item.last_version, "ended at")}</span>`}
      </div>
      ${part(input, value(item.input))}
      ${part(output, item.output && html`<${Value} text=${item.output} />`)}
      ${part("Error", failure(item.error))}
      ${part("Model was told", value(item.told))}
      <${Attachments} attachments=${item.attachments} />
      ${part("Agent", agents)}
    </div>
  `;
}

function Run({ item, agentId }) {
  const compare = link("/compare", { a: agentId, run_a: item.id, b: agentId });
  return html`
    <div class="item milestone">
      <div class="item-head">
        <span class=${TONES[item.status] ?? "faint"} title=${item.id}>Run ${item.status}</span>
        <span class="divider" />
        <${Usage} usage=${item.usage} />
        ${item.status === "started" && html`<a class="usage" href=${compare}>Compare this run</a>`}
      </div>
      ${failure(item.error)}
    </div>
  `;
}

function Edit({ item }) {
  return html`
    <div class="item call rewrite">
      <div class="item-head"><strong>An earlier ${item.role} message was edited</strong></div>
      <${TextDiff} before=${item.old ?? ""} after=${item.text ?? ""} />
    </div>
  `;
}

function Removal({ item }) {
  return html`
    <div class="item call rewrite">
      <div class="item-head"><strong>${counted(item.count, "message")} left the state</strong></div>
      <div class="faint"><${LongText} text=${item.old ?? ""} lines=${3} /></div>
    </div>
  `;
}

function Rollback({ item }) {
  const name = { undo: "Undone", redo: "Redone" }[item.name] ?? "Rolled back";
  return html`
    <div class="item milestone item-head">
      <strong class="warn">${name}</strong>
      ${item.to_version !== undefined && versionLink(item.to_version, "to")}
      <span class="divider" />
    </div>
  `;
}

function Note({ item }) {
  return html`
    <div class="item milestone">
      <div class="item-head">
        <strong class=${item.error ? "bad" : ""}>${NOTES[item.name] ?? item.name}</strong>
        <span>${cut(item.text ?? "")}</span>
        <span class="divider" />
      </div>
      ${failure(item.error)}
    </div>
  `;
}

function Attachments({ attachments }) {
  if (!attachments) return null;
  return html`<div class="row attachments">${attachments.map((each) => html`<${Attachment} ...${each} />`)}</div>`;
}

// A logged address is shown as text. Fetching it would tell whoever wrote it that somebody is looking.
function Attachment({ kind, media_type: type, name, url, bytes, data }) {
  const [isLarge, setLarge] = useState(false);
  if (data) {
    return html`
      <button type="button" class="plain picture" aria-pressed=${isLarge} onClick=${() => setLarge(!isLarge)}>
        <img src=${`data:${type};base64,${data}`} alt=${name ?? "An image in the conversation"} />
      </button>
    `;
  }
  const facts = [kind === "image" ? "Image" : "File", name, type, bytes && counted(bytes, "byte"), url];
  return html`<${Badge}>${facts.filter(Boolean).join(" · ")}${url && " (not fetched)"}<//>`;
}
