// Records in causal order from left to right, with a lane for each agent.

import { causeName, counted, cut, distinctly, moment } from "../../lib/format.js";
import { plainPath } from "../../lib/json.js";
import { html, useEffect, useRef } from "../../lib/preact.js";
import { agentLink, link } from "../../lib/route.js";

const LANE = 72;
const COLUMN = 104;
const ID_LENGTH = 36;

export const nameOf = (place) => JSON.stringify([place.agent_id, place.version]);

export const graphLink = (place) => link("/graph", { agent: place.agent_id, version: place.version });

export function Lanes({ graph, chosen }) {
  const { lanes, places, width } = layout(graph);
  const disputed = new Set(graph.conflicts.flatMap((each) => [nameOf(each.first), nameOf(each.second)]));
  const damaged = new Set(graph.problems.map(nameOf));
  const holder = useRef();
  useEffect(() => {
    holder.current.scrollLeft = (places.get(chosen)?.x ?? width) - holder.current.clientWidth / 2;
  }, [places.has(chosen) && chosen]);

  function curve(one, other, style, title) {
    const [a, b] = [places.get(nameOf(one)), places.get(nameOf(other))];
    if (!a || !b) return null;
    // A long link runs between the lanes, so that it does not seem to touch the records that it passes.
    const turn = (Math.sign(b.x - a.x) * COLUMN) / 2;
    const between = Math.abs(b.x - a.x) > COLUMN ? b.y + (Math.sign(a.y - b.y) * LANE) / 2 : (a.y + b.y) / 2;
    const leaving = `Q${a.x + turn / 2} ${between} ${a.x + turn} ${between}`;
    const d = `M${a.x} ${a.y}${leaving}H${b.x - turn}Q${b.x - turn / 2} ${between} ${b.x} ${b.y}`;
    return html`<path class="edge ${style}" d=${d}><title>${title}</title></path>`;
  }

  function record(node) {
    const name = nameOf(node);
    const style = [
      disputed.has(name) || damaged.has(name) ? "bad" : "message",
      damaged.has(name) ? "damaged" : "",
      name === chosen ? "chosen" : "",
    ].join(" ");
    return html`<${Record} key=${name} node=${node} ...${places.get(name)} style=${style} />`;
  }

  const labels = distinctly(lanes, ID_LENGTH);
  const middleOf = (at) => (at + 0.5) * LANE;
  return html`
    <div class="scroll tall">
      <div class="lanes">
        <ol>${lanes.map((id, at) => html`<li key=${id}><a href=${agentLink(id)} title=${id}>${labels[at]}</a></li>`)}</ol>
        <div ref=${holder}>
          <svg width=${width} height=${lanes.length * LANE} aria-label="Records and the links between them">
            ${lanes.map((_, at) => html`<line class="lane" x1="0" x2=${width} y1=${middleOf(at)} y2=${middleOf(at)} />`)}
            ${graph.edges.filter((edge) => edge.kind !== "next").map((edge) => curve(edge.from, edge.to, edge.kind, edge.kind))}
            ${graph.conflicts.map((each) => curve(each.first, each.second, "conflict", each.summary))}
            ${graph.nodes.map(record)}
          </svg>
        </div>
      </div>
    </div>
  `;
}

// Each record lies one column after the last of those that led to it.
// `skipped` counts its agent's versions between it and the last one shown.
function layout({ nodes, edges }) {
  const lanes = [...new Set(nodes.map((node) => node.agent_id))];
  const sources = Map.groupBy(edges, (edge) => nameOf(edge.to));
  const places = new Map();
  for (const node of nodes) {
    const incoming = sources.get(nameOf(node)) ?? [];
    const previous = incoming.find((edge) => edge.kind === "next")?.from.version ?? -1;
    places.set(nameOf(node), {
      x: Math.max(-COLUMN / 4, ...incoming.map((edge) => places.get(nameOf(edge.from))?.x ?? 0)) + COLUMN,
      y: (lanes.indexOf(node.agent_id) + 0.5) * LANE,
      skipped: node.version - previous - 1,
    });
  }
  return { lanes, places, width: Math.max(...[...places.values()].map((place) => place.x)) + COLUMN / 2 };
}

function Record({ node, x, y, skipped, style }) {
  const facts = [
    `${node.agent_id} v${node.version}`,
    !node.time_unknown && moment(node.time),
    node.intent,
    node.cause && causeName(node.cause),
    ...node.paths.map(plainPath),
  ];
  return html`
    ${skipped > 0 && html`<${Gap} node=${node} count=${skipped} x=${x - COLUMN / 2} y=${y} />`}
    <a href=${agentLink(node.agent_id, node.version, { tab: "state" })} class=${style}>
      <title>${facts.filter(Boolean).join("\n")}</title>
      <circle cx=${x} cy=${y} r="6" />
      <text x=${x} y=${y - 13}>v${node.version}</text>
      <text x=${x} y=${y + 23}>${cut(node.intent || node.cause?.name || node.cause?.kind || node.kind, 14)}</text>
    </a>
  `;
}

// Marks the versions that are left out before a record, and leads on to the graph of the last of them.
function Gap({ node, count, x, y }) {
  const last = node.version - 1;
  const text = `+${count.toLocaleString("en", { notation: "compact" })}`;
  const half = 5 + 3.5 * text.length;
  return html`
    <a class="gap" href=${graphLink({ ...node, version: last })}>
      <title>${counted(count, "version")} left out. Go on from version ${last}.</title>
      <rect x=${x - half} y=${y - 9} width=${2 * half} height="18" rx="9" />
      <text x=${x} y=${y + 4}>${text}</text>
    </a>
  `;
}
