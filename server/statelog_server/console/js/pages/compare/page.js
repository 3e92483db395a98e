// Two runs side by side: where they parted, their calls, and how their states differed.

import { AgentLink, Card, Notice, PageHeading } from "../../components/basics.js";
import { Loaded } from "../../components/loaded.js";
import { counted, number } from "../../lib/format.js";
import { html } from "../../lib/preact.js";
import { agentLink, changed, go } from "../../lib/route.js";
import { useApi } from "../../lib/use-api.js";
import { StateChanges } from "../conversation/changes.js";
import { Usage } from "../conversation/values.js";
import { Choice } from "./form.js";
import { Rows } from "./rows.js";

const PAGE_ROWS = 100;
const VERBS = { add: "only in B", remove: "only in A" };

export function ComparePage({ params }) {
  const { a, b, run_a, run_b, tools_only, exact, offset } = params;
  const wanted = {
    agents: [a, b],
    run_a,
    run_b,
    tools_only,
    exact,
    offset,
    limit: PAGE_ROWS,
    text_max: 20_000,
  };
  const found = useApi(a && b && "v1/compare", wanted, { timeoutSeconds: 120 });
  const again = found.data && html`<button type="button" onClick=${found.reload}>Refresh</button>`;
  return html`
    <${PageHeading} title="Compare two runs">${again}<//>
    <section class="card" aria-label="What to compare"><${Choice} params=${params} found=${found.data} /></section>
    ${
      a && b
        ? html`<${Loaded} from=${found}>${(data) => html`<${Comparison} found=${data} />`}<//>`
        : html`<p class="faint">Name two agents, or one agent twice and two of its runs.</p>`
    }
  `;
}

function Comparison({ found }) {
  const { parting, parted_at: versions, end_state: end } = found;
  const at = (name, version) =>
    html`<a href=${agentLink(found[name].agent_id, version)}>version ${version} of ${name.toUpperCase()}</a>`;
  const where =
    parting && html`<strong>They part at ${at("a", versions[0])} and ${at("b", versions[1])}. </strong>`;
  const tally = html`<span class="faint">${number(found.differing_rows)} of ${counted(found.total_rows, "row")} differ</span>`;
  const partsAtEnd = String(versions) === String(end.versions);
  return html`
    <div class="stack">
      <${Notice} tone=${parting ? "warn" : "accent"}>${where}${found.summary}<//>
      <div class="compare-columns">
        <${Card} title="Calls" tools=${tally}>
          <div class="compared-row compared-head"><span /><${Side} name="a" side=${found.a} /><${Side} name="b" side=${found.b} /></div>
          <${Turn} found=${found} way=${-1} />
          <${Rows} found=${found} />
          <${Turn} found=${found} way=${1} />
        <//>
        <div class="stack">
          ${parting && !partsAtEnd && html`<${States} title="States when they parted" gap=${parting.state} found=${found} />`}
          <${States} title="States at the end" gap=${end} found=${found} />
        </div>
      </div>
    </div>
  `;
}

function Side({ name, side }) {
  const facts = [
    side.run && `run ${side.run} of ${side.runs}`,
    `v${side.first} to v${side.last}`,
    counted(side.calls, "call"),
    side.failed_calls && `${number(side.failed_calls)} failed`,
  ];
  return html`
    <div>
      <div><strong class="side-mark side-${name}">${name.toUpperCase()}</strong> <${AgentLink} id=${side.agent_id} /></div>
      <div class="usage faint">${facts.filter(Boolean).join(" · ")}</div>
      <${Usage} usage=${side.usage} />
    </div>
  `;
}

// A button for the rows before or after those that are shown.
function Turn({ found: { offset, rows, total_rows: total }, way }) {
  const count = way < 0 ? Math.min(offset, total) : total - offset - rows.length;
  if (count <= 0) return null;
  const turn = () => go(changed({ offset: Math.max(0, Math.min(offset, total) + way * PAGE_ROWS) }));
  const label = counted(count, `${way < 0 ? "earlier" : "later"} row`);
  return html`<button type="button" class="more-steps" onClick=${turn}>${label}</button>`;
}

function States({ title, gap, found }) {
  const [a, b] = gap.versions;
  const linkTo = ({ op, path }) =>
    op === "remove" ? agentLink(found.a.agent_id, a, { path }) : agentLink(found.b.agent_id, b, { path });
  return html`
    <${Card} title=${title} tools=${html`<span><del>A v${a}</del> <ins>B v${b}</ins></span>`}>
      <${StateChanges} key=${String(gap.versions)} changes=${gap.changes} leftOut=${gap.changes_left_out} linkTo=${linkTo} verbs=${VERBS} shown=${8} />
      ${!gap.changes.length && html`<p class="faint">They are the same.</p>`}
    <//>
  `;
}
