// Records in causal order from left to right, with a lane for each agent.

import { AlertStatus } from "../../components/alert.js";
import { AgentLink, Card } from "../../components/basics.js";
import { Loaded } from "../../components/loaded.js";
import { Table } from "../../components/table.js";
import { causeName, cut, moment } from "../../lib/format.js";
import { html, useEffect, useRef } from "../../lib/preact.js";
import { agentLink, go, link } from "../../lib/route.js";
import { useApi } from "../../lib/use-api.js";

const LANE = 72;
const COLUMN = 76;
const name = (place) => JSON.stringify([place.agent_id, place.version]);

export function GraphPage({ params: { agent, version, limit = 60 } }) {
  const found = useApi("v1/graph", { agent, version, limit }, { every: 15 });
  const legend = html`<span class="message">— message</span><span class="spawn">— spawn or fork</span><span class="merge">— merge</span><span class="bad">╌ conflict</span>`;
  const columns = [
    ["Status", (conflict) => html`<${AlertStatus} alert=${conflict} />`],
    [
      "Path",
      (conflict) =>
        html`<a href=${agentLink(conflict.second.agent_id, conflict.second.version, { alert: conflict.id })}><code>${conflict.path || "all"}</code></a>`,
      "tight",
    ],
    ["Summary", (conflict) => conflict.summary, "wide"],
  ];
  return html`
    <div class="row">
      <h1 class="grow">${agent ? `Around ${cut(agent, 60)}${version ? ` v${version}` : ""}` : "Between agents"}</h1>
      ${agent && html`<a href=${link("/graph")}>The whole fleet</a>`}
      <input aria-label="Agent" placeholder="An agent's id" value=${agent ?? ""} onChange=${(event) => go(link("/graph", { agent: event.target.value || null }))} />
    </div>
    <${Loaded} from=${found}>${(graph) => html`<div class="stack">
      <${Card} title="Causal graph" tools=${legend}>
        ${graph.nodes.length ? html`<${Lanes} graph=${graph} chosen=${name({ agent_id: agent, version: Number(version) })} />` : html`<p class="faint">No agent has sent to, spawned or merged with another.</p>`}
        ${graph.truncated && html`<a href=${link("/graph", { agent, version, limit: Math.min(5000, 4 * limit) })}>Only the latest links are shown. Show more</a>`}
      <//>
      <${Card} title="Conflicts"><${Table} columns=${columns} rows=${graph.conflicts} empty="No two of these agents wrote the same thing unseen." /><//>
    </div>`}<//>
  `;
}

// Each record lies one column after the last of those that led to it.
function layout({ nodes, edges }) {
  const lanes = [...new Set(nodes.map((node) => node.agent_id))];
  const sources = Map.groupBy(edges, (edge) => name(edge.to));
  const places = new Map();
  for (const node of nodes) {
    const earlier = (sources.get(name(node)) ?? []).map((edge) => places.get(name(edge.from))?.x ?? 0);
    places.set(name(node), {
      x: Math.max(-COLUMN / 2, ...earlier) + COLUMN,
      y: (lanes.indexOf(node.agent_id) + 0.5) * LANE,
    });
  }
  return { lanes, places, width: Math.max(...[...places.values()].map((place) => place.x)) + COLUMN };
}

function Lanes({ graph, chosen }) {
  const { lanes, places, width } = layout(graph);
  const disputed = new Set(graph.conflicts.flatMap((each) => [name(each.first), name(each.second)]));
  const line = (one, other, style, title) => {
    const [a, b] = [places.get(name(one)), places.get(name(other))];
    return (
      a &&
      b &&
      html`<path class="edge ${style}" d=${`M${a.x} ${a.y}C${(a.x + b.x) / 2} ${a.y} ${(a.x + b.x) / 2} ${b.y} ${b.x} ${b.y}`}><title>${title}</title></path>`
    );
  };
  const holder = useRef();
  useEffect(() => {
    holder.current.scrollLeft = (places.get(chosen)?.x ?? width) - holder.current.clientWidth / 2;
  }, [places.has(chosen) && chosen]);
  return html`<div class="scroll tall"><div class="lanes">
    <ol>${lanes.map((id) => html`<li><${AgentLink} id=${id} /></li>`)}</ol>
    <div ref=${holder}><svg width=${width} height=${lanes.length * LANE} role="img" aria-label="Records and the links between them">
      ${lanes.map((_, at) => html`<line class="lane" x1="0" x2=${width} y1=${(at + 0.5) * LANE} y2=${(at + 0.5) * LANE} />`)}
      ${graph.edges.filter((edge) => edge.kind !== "next").map((edge) => line(edge.from, edge.to, edge.kind, edge.kind))}
      ${graph.conflicts.map((each) => line(each.first, each.second, "conflict", each.summary))}
      ${graph.nodes.map((node) => {
        const { x, y } = places.get(name(node));
        return html`<a href=${agentLink(node.agent_id, node.version)} class="${disputed.has(name(node)) ? "bad" : "message"} ${name(node) === chosen ? "chosen" : ""}">
          <title>${[`${node.agent_id} v${node.version}`, moment(node.time), node.intent, node.cause && causeName(node.cause), ...node.paths].filter(Boolean).join("\n")}</title>
          <circle cx=${x} cy=${y} r="6" />
          <text x=${x} y=${y - 12}>v${node.version}</text>
          <text x=${x} y=${y + 21}>${cut(node.intent || node.kind, 10)}</text>
        </a>`;
      })}
    </svg></div>
  </div></div>`;
}
