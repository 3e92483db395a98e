import { AlertNotice, AlertStatus, alertLink } from "../../components/alert.js";
import { AgentLink, Ago, Badge, Card } from "../../components/basics.js";
import { Chart, SERIES_MAX } from "../../components/chart.js";
import { Loaded } from "../../components/loaded.js";
import { Table } from "../../components/table.js";
import { cut, moment, number } from "../../lib/format.js";
import { html, useMemo } from "../../lib/preact.js";
import { amend, changed, go } from "../../lib/route.js";
import { useApi } from "../../lib/use-api.js";
import { Welcome } from "../welcome/page.js";

const RANGES = { "5m": 300, "15m": 900, "1h": 3600, "6h": 21600, "24h": 86400, "7d": 604800, "30d": 2592000 };
const PAGE = 25;
const live = { every: 5 };

export function FleetPage({ params, status }) {
  const { type, range = "15m" } = params;
  const scope = { type, since: params.since ?? `${range} ago`, until: params.until };
  const agents = useApi("v1/agents", { type, limit: 1 }, live);
  const firing = useApi("v1/alerts", { type, status: "firing", limit: 100 }, { every: 2 });
  const rate = useApi("v1/fleet/rate", scope, live);
  const shown = useApi(params.alert && "v1/alerts", { id: params.alert }, live);
  if (agents.data?.total === 0 && !type) return html`<${Welcome} />`;

  const rows = rate.data?.rows ?? [];
  const types = [...new Set([type, ...rows.map((row) => row.agent_type)])].filter(Boolean).sort();
  const lag = status && Math.max(0, ...Object.values(status.parts).map((part) => part.lag ?? 0));
  const tiles = [
    ["Firing alerts", firing.data?.total, firing.data?.total ? "bad" : "good"],
    ["Agents", agents.data?.total],
    ["Mutations in range", rate.data && rows.reduce((sum, row) => sum + row.mutations, 0)],
    ["Pipeline lag, records", lag, lag > 10000 ? "warn" : ""],
  ];
  return html`
    <div class="row">
      <h1 class="grow">Fleet</h1>
      <select aria-label="Agent type" value=${type ?? ""} onChange=${(event) => go(changed({ type: event.target.value || null, page: null }))}>
        <option value="">All types</option>
        ${types.map((name) => html`<option value=${name}>${cut(name, 40)}</option>`)}
      </select>
      <select aria-label="Time range" value=${params.since ? "" : range} onChange=${(event) => go(changed({ range: event.target.value, since: null, until: null }))}>
        ${params.since && html`<option value="" disabled>From ${moment(params.since)}</option>`}
        ${Object.keys(RANGES).map((name) => html`<option value=${name}>Last ${name}</option>`)}
      </select>
    </div>
    <${AlertNotice} from=${shown} />
    <div class="tiles">
      ${tiles.map(([name, value, tone]) => html`<div class="card tile"><span class="faint">${name}</span><strong class=${tone}>${value === undefined ? "–" : number(value)}</strong></div>`)}
    </div>
    <${Alerts} firing=${firing} scope=${scope} all=${params.alerts === "all"} />
    <${Card} title="Mutations a second, by type" tools=${html`<span class="faint hint">Drag to zoom</span>`}>
      <${Loaded} from=${rate}>${(data) => html`<${Rate} data=${data} params=${params} seconds=${RANGES[range] ?? 900} />`}<//>
    <//>
    <div class="columns">
      <${Ranking} title="Top mutators" path="top-mutators" scope=${scope} columns=${[
        ["Agent", (row) => html`<${AgentLink} id=${row.agent_id} />`],
        ["Type", (row) => row.agent_type],
        ["Mutations", (row) => number(row.mutations), "number"],
      ]} />
      <${Ranking} title="Hot paths" path="hot-paths" scope=${scope} columns=${[
        ["Path", (row) => html`<code>${cut(row.path, 60) || "(whole state)"}</code>`],
        ["Type", (row) => row.agent_type],
        ["Changes", (row) => number(row.changes), "number"],
      ]} />
      <${Ranking} title="Quiet for 10 minutes" path="quiet" scope=${{ type }} empty="Every running agent has written lately." columns=${[
        ["Agent", (row) => html`<${AgentLink} id=${row.agent_id} />`],
        ["Last did", (row) => cut(row.intent || row.kind, 40)],
        ["When", (row) => html`<${Ago} time=${row.time} />`, "number"],
      ]} />
    </div>
    <${Agents} params=${params} />
  `;
}

function Alerts({ firing, scope, all }) {
  const past = useApi(all && "v1/alerts", { ...scope, limit: 100 }, live);
  const columns = [
    ["Rule", (alert) => html`<a href=${alertLink(alert)}><strong>${alert.rule}</strong></a>`, "tight"],
    ["Status", (alert) => html`<${AlertStatus} alert=${alert} />`],
    [
      "Agent",
      (alert) =>
        alert.agent_id
          ? html`<a href=${alertLink(alert)}>${cut(alert.agent_id, 40)} v${alert.version}</a>`
          : `all ${alert.agent_type}`,
      "tight",
    ],
    ["Summary", (alert) => alert.summary, "wide"],
    ["Began", (alert) => html`<${Ago} time=${alert.started} />`, "number"],
  ];
  const toggle = html`<a href=${changed({ alerts: all ? null : "all" })}>${all ? "Show only firing" : "Show all in range"}</a>`;
  return html`<${Card} title=${all ? "Alerts in range" : "Firing alerts"} tools=${toggle}>
    <${Loaded} from=${all ? past : firing}>${({ alerts, total }) => html`
      <${Table} columns=${columns} rows=${alerts} empty=${all ? "No alert began in this range." : "Nothing is firing."} />
      ${total > alerts.length && html`<p class="faint">The latest ${alerts.length} of ${number(total)}.</p>`}
    `}<//>
  <//>`;
}

function Rate({ data, params, seconds }) {
  const [names, columns] = useMemo(() => {
    const step = data.step_seconds;
    const end = Date.parse(params.until) / 1000 || Date.now() / 1000;
    const start = Math.floor((Date.parse(params.since) / 1000 || end - seconds) / step) * step;
    const times = Array.from(
      { length: Math.min(Math.floor((end - start) / step) + 1, 10000) },
      (_, at) => start + at * step,
    );
    const totals = new Map();
    for (const row of data.rows)
      totals.set(row.agent_type, (totals.get(row.agent_type) ?? 0) + row.mutations);
    const busiest = [...totals.keys()]
      .sort((one, other) => totals.get(other) - totals.get(one))
      .slice(0, SERIES_MAX - 1)
      .sort();
    const names = [
      ...busiest.map((name) => cut(name, 30) || "no type"),
      ...(totals.size > busiest.length ? ["others"] : []),
    ];
    const values = names.map(() => times.map(() => 0));
    for (const row of data.rows) {
      const at = (Date.parse(row.time) / 1000 - start) / step;
      if (at in times) values.at(busiest.indexOf(row.agent_type))[at] += row.per_second;
    }
    return [names, [times, ...values]];
  }, [data]);
  const zoom = (...edges) => {
    const [since, until] = edges.map((edge) => new Date(edge * 1000).toISOString());
    location.hash = changed({ since, until });
  };
  if (!names.length) return html`<p class="faint">No mutation in this range. Choose a longer one.</p>`;
  return html`<${Chart} names=${names} data=${columns} height=${190} onRange=${zoom} />`;
}

function Ranking({ title, path, scope, columns, empty = "Nothing in this range." }) {
  const found = useApi(`v1/fleet/${path}`, { ...scope, limit: 6 }, { every: 10 });
  return html`<${Card} title=${title}>
    <${Loaded} from=${found}>${({ rows }) => html`<${Table} columns=${columns} rows=${rows} empty=${empty} />`}<//>
  <//>`;
}

function Agents({ params: { type, search = "", page: pageText } }) {
  const page = Math.max(0, parseInt(pageText, 10) || 0);
  const found = useApi(
    "v1/agents",
    { type, search, limit: PAGE, offset: page * PAGE },
    { every: 10, settleMs: 150 },
  );
  const columns = [
    [
      "Agent",
      (row) =>
        html`<${AgentLink} id=${row.agent_id} /> ${row.diverged && html`<${Badge} tone="bad">diverged<//>`}`,
      "tight",
    ],
    ["Type", (row) => row.agent_type],
    ["Last did", (row) => (row.ended ? html`<${Badge}>ended<//>` : cut(row.intent || row.kind, 60)), "tight"],
    [
      "Tags",
      (row) => Object.entries(row.tags).map((pair) => html`<${Badge}>${cut(pair.join("="), 40)}<//> `),
    ],
    ["Version", (row) => number(row.version), "number"],
    ["When", (row) => html`<${Ago} time=${row.time} />`, "number"],
  ];
  const field = html`<input type="search" placeholder="Search ids, types and tags" aria-label="Search agents" defaultValue=${search} size="28"
    onInput=${(event) => amend({ search: event.target.value || null, page: null })} />`;
  return html`<${Card} title="Agents" tools=${field}>
    <${Loaded} from=${found}>${({ agents, total }) => html`
      <${Table} tall columns=${columns} rows=${agents} empty="No agent fits." />
      ${
        total > PAGE &&
        html`<div class="row entry">
        <span class="faint grow">${number(page * PAGE + 1)} to ${number(page * PAGE + agents.length)} of ${number(total)}</span>
        <button disabled=${!page} onClick=${() => amend({ page: page - 1 })}>Previous</button>
        <button disabled=${(page + 1) * PAGE >= total} onClick=${() => amend({ page: page + 1 })}>Next</button>
      </div>`
      }
    `}<//>
  <//>`;
}
