// The calls of two runs, side by side. Those that are the same take one line each, until they are opened.

import { Badge } from "../../components/basics.js";
import { TextDiff } from "../../components/text-diff.js";
import { classes, counted, cut } from "../../lib/format.js";
import { html, useState } from "../../lib/preact.js";
import { agentLink } from "../../lib/route.js";
import { LongText, Usage, Value } from "../conversation/values.js";

// How many equal rows stay in view on either side of a difference.
const AROUND = 2;
const PARTS = { input: "Input", output: "Output", error: "Error" };
const KINDS = {
  llm_call: "Model",
  tool_call: "Tool",
  user_input: "User",
  approval: "Approval",
  handoff: "Hand-over",
  directive: "Directive",
  system: "System prompt",
};

export function Rows({ found }) {
  const rows = found.rows.map((row, at) => ({ ...row, place: found.offset + at }));
  const stretches = [];
  for (const row of rows) {
    const last = stretches.at(-1);
    if (row.status === "same" && last?.[0].status === "same") last.push(row);
    else stretches.push([row]);
  }
  const stretch = (each) => html`<${Stretch} key=${each[0].place} rows=${each} found=${found} />`;
  return html`<ol class="compared">${stretches.map(stretch)}</ol>`;
}

function Stretch({ rows, found }) {
  const [isOpen, setOpen] = useState(false);
  const shown = (some) => some.map((row) => html`<${Row} key=${row.place} row=${row} found=${found} />`);
  const hidden = rows.length - 2 * AROUND;
  if (isOpen || hidden < 2) return shown(rows);
  return html`
    ${shown(rows.slice(0, AROUND))}
    <li class="same-stretch">
      <button type="button" class="unfold" onClick=${() => setOpen(true)}>${counted(hidden, "more call")} that both made</button>
    </li>
    ${shown(rows.slice(-AROUND))}
  `;
}

function Row({ row, found }) {
  const [toggled, setToggled] = useState();
  const isOpen = toggled ?? row.status !== "same";
  const isParting = row.place === found.parting?.row;
  // Two texts of one call get a diff across both columns. Different calls have nothing to match.
  const diffed = row.differs.includes("name") ? [] : row.differs.filter((part) => row.a[part] && row.b[part]);
  const label = {
    same: "same",
    changed: `other ${row.differs.join(", ")}`,
    only_a: "only in A",
    only_b: "only in B",
  }[row.status];
  const side = (name) =>
    html`<${Call} name=${name} call=${row[name]} agent=${found[name].agent_id} isOpen=${isOpen} without=${diffed} />`;
  const diff = (part) => html`
    <div class="part across">
      <span class="part-name">${PARTS[part]}</span>
      <${TextDiff} before=${row.a[part]} after=${row.b[part]} />
    </div>
  `;
  return html`
    <li class=${classes("compared-row", row.status, isParting && "parting")}>
      <button type="button" class="plain verdict" aria-expanded=${isOpen} onClick=${() => setToggled(!isOpen)}>
        <span class="faint">${isOpen ? "▾" : "▸"} </span>
        <span class=${row.status === "same" ? "faint" : "warn"}>${label}</span>
        ${isParting && html`<div><${Badge} tone="bad">They part here<//></div>`}
      </button>
      ${side("a")}${side("b")}${isOpen && diffed.map(diff)}
    </li>
  `;
}

function Call({ name, call, agent, isOpen, without }) {
  if (!call) return html`<div class="compared-call absent" />`;
  const isProse = (part) =>
    ["user_input", "system"].includes(call.kind) || (call.kind === "llm_call" && part === "output");
  const shown = (part) => html`
    <div class=${classes("part", part === "error" && "bad")}>
      <span class="part-name">${PARTS[part]}</span>
      ${isProse(part) ? html`<${LongText} text=${call[part]} lines=${6} />` : html`<${Value} text=${call[part]} />`}
    </div>
  `;
  const parts = Object.keys(PARTS).filter((part) => call[part] && !without.includes(part));
  return html`
    <div class="compared-call of-${name}">
      <div class=${classes("item-head", !isOpen && "one-line")}>
        <a href=${agentLink(agent, call.version, { tab: "conversation" })}>${name.toUpperCase()} v${call.version}</a>
        <span class="faint">${KINDS[call.kind]}</span>
        <strong class="mono">${call.name}</strong>
        ${call.error && html`<${Badge} tone="bad">failed<//>`}
        ${call.pending && html`<${Badge} tone="warn">pending<//>`}
        <span class="faint grow gist">${!isOpen && cut(call.input ?? call.output ?? "", 120)}</span>
        ${isOpen && html`<${Usage} usage=${call.usage} />`}
      </div>
      ${isOpen && parts.map(shown)}
      ${isOpen && call.cut && html`<span class="usage faint">This is cut. The version's link leads to all of it.</span>`}
    </div>
  `;
}
