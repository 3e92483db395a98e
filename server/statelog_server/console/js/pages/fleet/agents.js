// The list of all agents, and the rankings.

import { Ago, Badge, Card } from "../../components/basics.js";
import { HeldBadge } from "../../components/directive.js";
import { Filter, pageOf, SearchFilter } from "../../components/filters.js";
import { Loaded } from "../../components/loaded.js";
import { SteadyTable } from "../../components/steady-table.js";
import { Pager } from "../../components/table.js";
import { cut, cutMiddle, number } from "../../lib/format.js";
import { distinctLabels } from "../../lib/labels.js";
import { html, useEffect, useRef } from "../../lib/preact.js";
import { agentLink, amend } from "../../lib/route.js";
import { useApi } from "../../lib/use-api.js";

const PAGE = 25;
const ORDERS = [
  ["", "Latest first"],
  ["id", "By id"],
  ["versions", "Most versions first"],
];

// A column of links to the rows' agents, in which no two ids look alike.
export function agentColumn(rows, idOf, linkOf = (row) => agentLink(idOf(row)), length = 44) {
  const labels = distinctLabels(rows.map(idOf), length);
  const cell = (row) =>
    html`<a href=${linkOf(row)} title=${idOf(row)}>${labels.get(idOf(row)) ?? idOf(row)}</a>`;
  return ["Agent", cell, "subject"];
}

const agentOf = (row) => row.agent_id;

// `held` are rows of v1/directives/agents.
export function Agents({ params: { type, search = "", order, page: pageText, show }, held }) {
  const page = pageOf(pageText);
  const wanted = { type, search, order, limit: PAGE, offset: page * PAGE };
  const found = useApi("v1/agents", wanted, { every: 10, settleMs: 150 });
  const holder = useRef();
  // A link to the agents of a tag would otherwise change only what is below the screen.
  useEffect(() => {
    if (show !== "agents" || !found.data || found.stale) return;
    holder.current.scrollIntoView();
    amend({ show: null });
  }, [show, found.data]);

  const holds = new Map(held.map((each) => [each.agent, each]));
  const marks = (row) => html`
    ${holds.has(row.agent_id) && html` <${HeldBadge} held=${holds.get(row.agent_id)} />`}
    ${row.diverged && html` <${Badge} tone="bad">diverged<//>`}
  `;
  const list = ({ agents, total }) => {
    const [, name] = agentColumn(agents, agentOf);
    const columns = [
      ["Agent", (row) => html`${name(row)}${marks(row)}`, "subject"],
      ["Type", (row) => row.agent_type],
      ["Last did", (row) => (row.ended ? html`<${Badge}>ended<//>` : cut(row.intent || row.kind, 60))],
      ["Tags", (row) => Object.entries(row.tags).map((pair) => html`<${Tag} text=${pair.join("=")} /> `)],
      ["Version", (row) => number(row.version), "number"],
      ["When", (row) => html`<${Ago} time=${row.time} />`, "number"],
    ];
    return html`
      <${SteadyTable} key=${JSON.stringify(wanted)} columns=${columns} rows=${agents} rowKey=${agentOf} empty="No agent fits." />
      <${Pager} page=${page} size=${PAGE} total=${total} onPage=${(next) => amend({ page: next || null })} />
    `;
  };
  const tools = html`
    <${SearchFilter} label="Search agents" placeholder="Id, type or tag=value" value=${search} />
    <${Filter} label="Order of the agents" name="order" value=${order} options=${ORDERS} />
  `;
  return html`<div ref=${holder} class="whole-page">
    <${Card} title="Agents" tools=${tools}><${Loaded} from=${found}>${list}<//><//>
  </div>`;
}

function Tag({ text }) {
  return html`<button type="button" class="plain" title="Search for ${text}" onClick=${() => amend({ search: text, page: null })}>
    <${Badge}>${cutMiddle(text, 40)}<//>
  </button>`;
}

export function Rankings({ scope }) {
  const agent = (rows) => agentColumn(rows, agentOf, undefined, 30);
  const type = ["Type", (row) => cutMiddle(row.agent_type, 24)];
  const mutators = (rows) => [agent(rows), type, ["Mutations", (row) => number(row.mutations), "number"]];
  const paths = () => [
    [
      "Path",
      (row) => html`<code title=${row.path}>${cutMiddle(row.path, 60) || "(whole state)"}</code>`,
      "subject",
    ],
    type,
    ["Changes", (row) => number(row.changes), "number"],
  ];
  const quiet = (rows) => [
    agent(rows),
    ["Last did", (row) => cut(row.intent || row.kind, 40)],
    ["When", (row) => html`<${Ago} time=${row.time} />`, "number"],
  ];
  return html`<div class="columns">
    <${Ranking} title="Top mutators" path="top-mutators" scope=${scope} columnsFor=${mutators} />
    <${Ranking} title="Hot paths" path="hot-paths" scope=${scope} columnsFor=${paths} />
    <${Ranking} title="Quiet for 10 minutes" path="quiet" scope=${{ type: scope.type }} columnsFor=${quiet}
      empty="Every running agent has written lately." />
  </div>`;
}

function Ranking({ title, path, scope, columnsFor, empty = "Nothing in this range." }) {
  const found = useApi(`v1/fleet/${path}`, { ...scope, limit: 6 }, { every: 10 });
  const rowKey = (row) => JSON.stringify([row.agent_id, row.agent_type, row.path]);
  const list = ({ rows }) =>
    html`<${SteadyTable} key=${JSON.stringify(scope)} columns=${columnsFor(rows)} rows=${rows} rowKey=${rowKey} empty=${empty} />`;
  return html`<${Card} title=${title}><${Loaded} from=${found}>${list}<//><//>`;
}
