// The orders that stand, the agents that they hold, and past orders. Searching and paging happen here,
// in the latest ones that the server has sent.

import { AgentLink, Ago, Card } from "../../components/basics.js";
import { Operate } from "../../components/confirm.js";
import {
  ActionBadge,
  Author,
  HeldBadge,
  isHold,
  Obedience,
  ObedienceCounts,
  Target,
  useHeldAgents,
} from "../../components/directive.js";
import { pageOf, SearchFilter } from "../../components/filters.js";
import { Loaded } from "../../components/loaded.js";
import { agentTarget, Order, targetName } from "../../components/order.js";
import { SteadyTable } from "../../components/steady-table.js";
import { Pager } from "../../components/table.js";
import { cut, number } from "../../lib/format.js";
import { html } from "../../lib/preact.js";
import { amend, link } from "../../lib/route.js";
import { useApi } from "../../lib/use-api.js";

const PAGE = 25;
const ORDERS = { limit: 1000, agents_limit: 0 };

const textOf = (directive) => [directive.action, directive.target, directive.author, directive.reason];

function fitting(rows, texts, search = "") {
  const wanted = search.trim().toLowerCase();
  return rows.filter((row) => texts(row).some((text) => text.toLowerCase().includes(wanted)));
}

const ORDER_COLUMNS = [
  [
    "Order",
    (it) => html`<a href=${link("/directives", { id: it.id })}><${ActionBadge} directive=${it} /></a>`,
  ],
  ["For", (it) => html`<${Target} directive=${it} />`, "subject"],
  ["Agents", (it) => html`<${ObedienceCounts} directive=${it} />`],
  ["By", (it) => html`<${Author} directive=${it} />`],
  ["Reason", (it) => cut(it.reason, 300), "wide"],
  ["Given", (it) => html`<${Ago} time=${it.time} />`, "number"],
];

export function ReleaseButton({ directive, ask }) {
  const remark = isHold(directive)
    ? undefined
    : "The agent will not go back. If it is held, it is released as it is.";
  const onClick = () => ask(Order, { action: "release", targets: [directive], remark });
  return html`<${Operate} onClick=${onClick}>${isHold(directive) ? "Release" : "Call off"}<//>`;
}

export function ReleaseAgent({ agent, hold, ask }) {
  const remark =
    hold.target_kind === "agent"
      ? undefined
      : `Only this agent goes on. The ${hold.action} of ${targetName(hold)} stands for the others.`;
  const onClick = () => ask(Order, { action: "release", targets: [agentTarget(agent)], remark });
  return html`<${Operate} onClick=${onClick}>Release<//>`;
}

export function StandingOrders({ params, ask, round }) {
  const found = useApi("v1/directives", ORDERS, { every: 3, watch: round });
  const rows = fitting(found.data?.directives ?? [], textOf, params.search);
  // One release lifts all holds on its target.
  const targets = [...Map.groupBy(rows.filter(isHold), (it) => `${it.target_kind} ${it.target}`).values()];
  const releaseAll = () => ask(Order, { action: "release", targets: targets.map(([first]) => first) });
  const columns = [
    ...ORDER_COLUMNS,
    ["", (it) => html`<${ReleaseButton} directive=${it} ask=${ask} />`, "buttons"],
  ];
  return html`<${List} title="Standing directives" empty="Nothing is paused or stopped."
    ...${{ found, rows, columns, params, round }} sent=${found.data?.directives} rowKey=${(it) => it.id}>
    ${targets.length > 1 && html`<${Operate} onClick=${releaseAll}>Release all ${number(targets.length)}<//>`}
  <//>`;
}

export function PastOrders({ params, round }) {
  const found = useApi("v1/directives", { ...ORDERS, ended: true }, { every: 10, watch: round });
  const rows = fitting(found.data?.directives.filter((it) => !it.standing) ?? [], textOf, params.search);
  return html`<${List} title="Past directives" empty="No order has ended yet." columns=${ORDER_COLUMNS}
    ...${{ found, rows, params, round }} sent=${found.data?.directives} rowKey=${(it) => it.id} />`;
}

export function HeldAgents({ params, ask, round }) {
  const found = useHeldAgents(round);
  const texts = (it) => [it.agent, it.type, ...textOf(it.directive)];
  const rows = fitting(found.data?.agents ?? [], texts, params.search);
  const through = ({ directive }) =>
    directive.target_kind !== "agent" && html`, on <${Target} directive=${directive} />`;
  const columns = [
    ["Agent", (it) => html`<${AgentLink} id=${it.agent} length=${100} />`, "subject"],
    ["Type", (it) => it.type],
    [
      "Status",
      (it) =>
        html`<${HeldBadge} held=${it} /> ${it.status !== "obeyed" && html`<${Obedience} status=${it.status} />`}`,
    ],
    ["By", (it) => html`<${Author} directive=${it.directive} />${through(it)}`],
    ["Reason", (it) => cut(it.directive.reason, 300), "wide"],
    ["Given", (it) => html`<${Ago} time=${it.directive.time} />`, "number"],
    ["", (it) => html`<${ReleaseAgent} agent=${it.agent} hold=${it.directive} ask=${ask} />`, "buttons"],
  ];
  return html`<${List} title="Held agents" empty="No agent is paused or stopped."
    ...${{ found, rows, columns, params, round }} sent=${found.data?.agents} rowKey=${(it) => it.agent} />`;
}

// `rows` are those of `sent` that fit the search.
function List({ title, empty, found, sent, rows, columns, rowKey, params, round, children }) {
  const search = html`<${SearchFilter} label="Search directives" placeholder="Target, author, rule or reason"
    value=${params.search} />`;
  const list = ({ total }) => html`
    <${PagedTable} ...${{ rows, columns, rowKey, params, round }} empty=${params.search?.trim() ? "Nothing fits." : empty} />
    ${total > sent.length && html`<p class="faint">Only the latest ${number(sent.length)} of ${number(total)} are listed and searched.</p>`}
  `;
  return html`<${Card} title=${title} tools=${html`${search}${children}`}><${Loaded} from=${found}>${list}<//><//>`;
}

export function PagedTable({ rows, params, round, ...properties }) {
  const page = pageOf(params.page);
  return html`<div class="whole-page">
    <${SteadyTable} key=${[page, round, params.search].join()} ...${properties}
      rows=${rows.slice(page * PAGE, (page + 1) * PAGE)} />
    <${Pager} page=${page} size=${PAGE} total=${rows.length} onPage=${(next) => amend({ page: next || null })} />
  </div>`;
}
