// The records that led to one another, around one of them or in the whole fleet, and their conflicts.

import { AlertStatus } from "../../components/alert.js";
import { AgentLink, Card, PageHeading, Problem } from "../../components/basics.js";
import { Loaded } from "../../components/loaded.js";
import { Table } from "../../components/table.js";
import { TextInput } from "../../components/text-input.js";
import { counted, cutMiddle } from "../../lib/format.js";
import { plainPath } from "../../lib/json.js";
import { html } from "../../lib/preact.js";
import { changed, go, link } from "../../lib/route.js";
import { useApi } from "../../lib/use-api.js";
import { graphLink, Lanes, nameOf } from "./lanes.js";

const LIMIT_DEFAULT = 60;
const LIMIT_MAX = 5000;
const PROBLEMS_SHOWN = 3;

const LEGEND = html`
  <span class="message">— message</span><span class="spawn">— spawn or fork</span>
  <span class="merge">— merge</span><span class="bad">╌ conflict</span>
  <span class="faint">+n: versions left out</span>
`;

export function GraphPage({ params: { agent, version, limit = LIMIT_DEFAULT } }) {
  const found = useApi("v1/graph", { agent, version, limit }, { every: 15, timeoutSeconds: 120 });
  const title = agent ? `Around ${cutMiddle(agent, 120)}${version ? ` v${version}` : ""}` : "Between agents";
  const chosen = nameOf({ agent_id: agent, version: Number(version) });
  const content = (graph) => html`
    <div class="stack">
      <${Damage} problems=${graph.problems} />
      <${Card} title="Causal graph" tools=${LEGEND}>
        ${
          graph.nodes.length
            ? html`<${Lanes} graph=${graph} chosen=${chosen} />`
            : html`<p class="faint">No agent has sent to, spawned or merged with another.</p>`
        }
        <${LooseEnds} graph=${graph} />
        ${graph.truncated && html`<${More} limit=${Number(limit)} />`}
      <//>
      <${Conflicts} conflicts=${graph.conflicts} />
    </div>
  `;
  return html`
    <${PageHeading} title=${title}>
      ${agent && html`<a href=${link("/graph")}>The whole fleet</a>`}
      <${TextInput} key="agent" aria-label="Agent" placeholder="An agent's id" size="36" value=${agent}
        onCommit=${(text) => go(link("/graph", { agent: text.trim() || null }))} />
    <//>
    <${Loaded} from=${found}>${content}<//>
  `;
}

function Damage({ problems }) {
  if (!problems.length) return null;
  const messages = problems.slice(0, PROBLEMS_SHOWN).map((problem) => problem.message);
  if (problems.length > PROBLEMS_SHOWN)
    messages.push(`And ${counted(problems.length - PROBLEMS_SHOWN, "more record")}.`);
  return html`<${Problem} error=${{ message: `${messages.join(" ")} The graph may be false.` }} />`;
}

function More({ limit }) {
  const more = html`<a href=${changed({ limit: Math.min(LIMIT_MAX, 4 * limit) })}>Show more</a>`;
  return html`<p class="entry">Only some of the links are shown. ${limit < LIMIT_MAX && more}</p>`;
}

// Links whose other end is not in the graph.
function LooseEnds({ graph: { nodes, edges, outside = [] } }) {
  const shown = new Set(nodes.map(nameOf));
  const label = (place) => `${cutMiddle(place.agent_id)} v${place.version}`;
  const lost = ({ from, to }) => html`
    <div class="entry">
      ${label(to)} took in <a href=${graphLink(from)}>${label(from)}</a>, which is left out or is not stored.
    </div>
  `;
  const crossing = (place) => html`
    <div class="entry">
      ${label(place)} ${place.direction === "from" ? "took in something from" : "went to"} an agent that your token may not see.
    </div>
  `;
  const entries = [
    ...edges.filter((edge) => !shown.has(nameOf(edge.from))).map(lost),
    ...outside.map(crossing),
  ];
  return entries.length ? html`<div class="scroll faint">${entries}</div>` : null;
}

function Conflicts({ conflicts }) {
  const side = (name) => (conflict) => {
    const { agent_id: id, version } = conflict[name];
    return html`<${AgentLink} id=${id} version=${version} alert=${conflict.id} /> v${version}`;
  };
  const columns = [
    ["Status", (conflict) => html`<${AlertStatus} alert=${conflict} />`],
    ["Path", (conflict) => html`<code>${plainPath(conflict.path) || "all"}</code>`],
    ["First", side("first"), "tight"],
    ["Second", side("second"), "tight"],
    ["Summary", (conflict) => conflict.summary, "wide"],
  ];
  return html`
    <${Card} title="Conflicts">
      <${Table} columns=${columns} rows=${conflicts} rowKey=${(conflict) => conflict.id}
        empty="No two of these agents wrote the same thing unseen." />
    <//>
  `;
}
