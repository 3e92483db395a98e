// What one record did and why, and the difference between two versions.

import { AgentLink, Card, Problem } from "../../components/basics.js";
import { Loaded } from "../../components/loaded.js";
import { LongText, Value, ValueChange } from "../../components/value.js";
import { causeName, counted, cutMiddle, moment, number } from "../../lib/format.js";
import { parsed, plainPath } from "../../lib/json.js";
import { html, useMemo, useState } from "../../lib/preact.js";
import { changed, link } from "../../lib/route.js";

const CHANGES_AT_ONCE = 200;

// `linkTo(index)` is the address of the field that an op changed. A record on a branch has no graph.
export function Mutation({ id, record, linkTo, onBranch }) {
  const causes = [record.cause, ...(record.other_causes ?? [])].filter(Boolean);
  const parent = (each) =>
    html`<div><${AgentLink} id=${each.agent_id} version=${each.version} /> v${each.version}</div>`;
  const facts = [
    ["Time", record.time_unknown ? "unknown" : moment(record.time)],
    ["Kind", record.kind !== "mutate" && record.kind],
    ["Intent", record.intent && html`<${LongText} text=${record.intent} />`],
    ...causes.flatMap((cause) => [
      ["Cause", html`<${LongText} text=${causeName(cause)} />`],
      ["Input", cause.input && html`<${Logged} text=${cause.input} />`],
      ["Output", cause.output && html`<${Logged} text=${cause.output} />`],
      ["Error", cause.error && html`<span class="bad"><${LongText} text=${cause.error} Tag="code" /></span>`],
    ]),
    ["From", record.parents.length > 0 && record.parents.map(parent)],
    ["Trace", record.trace_id && html`<code>${record.trace_id}</code>`],
    ["Delivered by", record.principal !== "anonymous" && record.principal],
    ["Hash", html`<code title=${record.hash}>${record.hash.slice(0, 16)}</code>`],
  ];
  const graph = html`<a href=${link("/graph", { agent: id, version: record.version })}>Why, and what it reached</a>`;
  const sides = (op) => [parsed(op.old), parsed(op.new)];
  return html`
    <${Card} title=${`Mutation ${record.version}`} tools=${!onBranch && graph}>
      ${record.problem && html`<${Problem} error=${record.problem} />`}
      <dl>${facts.filter(([, value]) => value).map(([name, value]) => html`<dt>${name}</dt><dd>${value}</dd>`)}</dl>
      <${Changes} steps=${record.ops} sides=${sides} linkTo=${linkTo} />
    <//>
  `;
}

function Logged({ text }) {
  const value = useMemo(() => parsed(text), [text]);
  return html`<${Value} value=${value} />`;
}

// `from` is what useApi() gave for v1/diff.
export function Difference({ from, linkTo }) {
  const content = ({ from, to, patch }) => html`
    <p class="faint">
      From version ${from} to ${to}${patch.length ? `: ${counted(patch.length, "change")}` : ", the state is the same"}.
    </p>
    <${Changes} key=${`${from} ${to}`} steps=${patch} sides=${(step) => [step.old, step.value]} linkTo=${linkTo} />
  `;
  return html`
    <${Card} title="Difference" tools=${html`<a href=${changed({ from: null, side: null })}>Close</a>`}>
      <${Loaded} from=${from}>${content}<//>
    <//>
  `;
}

// `sides(step)` gives the old and the new value.
function Changes({ steps, sides, linkTo }) {
  const [count, setCount] = useState(CHANGES_AT_ONCE);
  const values = useMemo(() => steps.slice(0, count).map(sides), [steps, count]);
  function entry([before, after], at) {
    const { op, path } = steps[at];
    const name = html`<code title=${plainPath(path)}>${cutMiddle(plainPath(path), 200) || "the whole state"}</code>`;
    return html`
      <div class="entry">
        <span class="faint">${op}</span> ${linkTo?.(at) ? html`<a href=${linkTo(at)}>${name}</a>` : name}
        <${ValueChange} before=${before} after=${after} />
      </div>
    `;
  }
  return html`
    <div class="scroll">${values.map(entry)}</div>
    ${
      steps.length > count &&
      html`<button type="button" onClick=${() => setCount(5 * count)}>Show more of the other ${number(steps.length - count)}</button>`
    }
  `;
}
