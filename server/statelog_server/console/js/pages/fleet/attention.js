// What needs a person: the latest alerts and held agents. Their own pages have them all.

import {
  AlertCounts,
  AlertStatus,
  alertLink,
  Handled,
  Outcome,
  Severity,
  wideSubject,
} from "../../components/alert.js";
import { Ago, Card } from "../../components/basics.js";
import { Author, HeldBadge, Obedience } from "../../components/directive.js";
import { Loaded } from "../../components/loaded.js";
import { SteadyTable } from "../../components/steady-table.js";
import { cut, number } from "../../lib/format.js";
import { html } from "../../lib/preact.js";
import { changed, link } from "../../lib/route.js";
import { useApi } from "../../lib/use-api.js";
import { agentColumn } from "./agents.js";

const ROWS_MAX = 5;
const ROWS_IN_RANGE_MAX = 100;

// `firing` is what useApi() returned for the groups of firing alerts.
export function Alerts({ firing, scope: { type, since, until }, inRange }) {
  // An alert belongs to a range in which it was open, however long before that it began.
  const which = inRange
    ? { open_since: since, until, limit: ROWS_IN_RANGE_MAX }
    : { status: "firing", limit: ROWS_MAX };
  const found = useApi("v1/alerts", { type, ...which }, { every: 3 });
  const tools = html`<a href=${changed({ alerts: inRange ? null : "all" })}>
    ${inRange ? "Show only firing" : "Show all in range"}
  </a>`;

  const list = ({ alerts, total }) => {
    const [, agent] = agentColumn(alerts, (alert) => alert.agent_id, alertLink);
    const columns = [
      ["Rule", (alert) => html`<a href=${alertLink(alert)}><strong>${alert.rule}</strong></a>`, "tight"],
      ["Status", (alert) => html`<${Marks} alert=${alert} />`],
      [
        "Agent",
        (alert) => (alert.agent_id ? html`${agent(alert)} v${alert.version}` : wideSubject(alert)),
        "subject",
      ],
      ["Summary", (alert) => cut(alert.summary, 300), "wide"],
      ["Began", (alert) => html`<${Ago} time=${alert.started} />`, "number"],
    ];
    const hasMore = total > alerts.length;
    const all = link("/alerts", { type, status: inRange ? "all" : null });
    return html`
      ${hasMore && !inRange && html`<${Rules} groups=${firing.data?.groups ?? []} type=${type} />`}
      <${SteadyTable} key=${JSON.stringify([type, which])} columns=${columns} rows=${alerts} rowKey=${(alert) => alert.id}
        empty=${inRange ? "No alert was open in this range." : "Nothing is firing."} />
      ${hasMore && html`<${More} shown=${alerts.length} total=${total} href=${all} label="Sort through them" />`}
    `;
  };
  return html`<${Card} title=${inRange ? "Alerts in range" : "Firing alerts"} tools=${tools}>
    <${Loaded} from=${found}>${list}<//>
  <//>`;
}

function Marks({ alert }) {
  return html`
    <${AlertStatus} alert=${alert} /> <${Severity} name=${alert.labels.severity} />${" "}
    <${Outcome} alert=${alert} /> <${Handled} alert=${alert} />
  `;
}

// In a storm the latest alerts are all of one rule, and would hide a worse one.
function Rules({ groups, type }) {
  const chip = (group) => html`<a key=${group.rule} href=${link("/alerts", { type, rule: group.rule })}>
    <strong>${group.rule}</strong><${Severity} name=${group.severity} /><${AlertCounts} counts=${group} />
  </a>`;
  return html`<div class="row rule-chips">${groups.slice(0, 2 * ROWS_MAX).map(chip)}</div>`;
}

function More({ shown, total, href, label }) {
  return html`<div class="entry faint">The latest ${shown} of ${number(total)}. <a href=${href}>${label}</a></div>`;
}

export function Held({ agents, type }) {
  const rows = agents.slice(0, ROWS_MAX);
  const deaf = (it) => it.status === "not_listening" && html`<${Obedience} status=${it.status} />`;
  const columns = [
    agentColumn(rows, (it) => it.agent),
    ["Status", (it) => html`<${HeldBadge} held=${it} /> ${deaf(it)}`],
    ["By", (it) => html`<${Author} directive=${it.directive} />`],
    ["Reason", (it) => cut(it.directive.reason, 300), "wide"],
    ["Given", (it) => html`<${Ago} time=${it.directive.time} />`, "number"],
  ];
  const all = link("/directives", { tab: "agents", search: type });
  return html`<${Card} title="Paused and stopped">
    <${SteadyTable} key=${type} columns=${columns} rows=${rows} rowKey=${(it) => it.agent} />
    ${agents.length > ROWS_MAX && html`<${More} shown=${ROWS_MAX} total=${agents.length} href=${all} label="See them all" />`}
  <//>`;
}
