import { AlertNotice, RulesMistake } from "../../components/alert.js";
import { PageHeading } from "../../components/basics.js";
import { useHeldAgents } from "../../components/directive.js";
import { Filter, RANGES, TypeFilter } from "../../components/filters.js";
import { classes, counted, moment, number } from "../../lib/format.js";
import { html } from "../../lib/preact.js";
import { link } from "../../lib/route.js";
import { useApi } from "../../lib/use-api.js";
import { Welcome } from "../welcome/page.js";
import { Agents, Rankings } from "./agents.js";
import { Alerts, Held } from "./attention.js";
import { Rate } from "./rate.js";
import { cost, USAGE_REFRESH, Usage } from "./usage.js";

const LAG_WARNING_RECORDS = 10_000;
const TIMES = [...RANGES.map((name) => [name, `Last ${name}`]), ["all", "All time"]];
const live = { every: 5 };

export function FleetPage({ params, status }) {
  const { type, range = "15m" } = params;
  const since = params.since ?? (range === "all" ? "1970-01-01T00:00:00Z" : `${range} ago`);
  const scope = { type, since, until: params.until };
  const agents = useApi("v1/agents", { type, limit: 1 }, live);
  const firing = useApi("v1/alerts/groups", { type, status: "firing" }, { every: 3 });
  const rate = useApi("v1/fleet/rate", scope, live);
  const usage = useApi("v1/fleet/usage", { ...scope, by: "fleet" }, USAGE_REFRESH);
  const rules = useApi("v1/rules", {}, live);
  const linked = useApi(params.alert && "v1/alerts", { id: params.alert }, live);
  const holds = useHeldAgents();
  const held = holds.data?.agents.filter((each) => !type || each.type === type);
  const mistake = html`<${RulesMistake} rules=${rules.data} />`;
  if (agents.data?.total === 0 && !type) return html`${mistake}<${Welcome} />`;

  const zoomed = params.since && `From ${moment(params.since)}`;
  return html`
    <${PageHeading} title="Fleet">
      <${TypeFilter} value=${type} />
      <${Filter} label="Time range" name="range" value=${zoomed ?? range} options=${TIMES} clears=${["since", "until"]} />
    <//>
    ${mistake}
    <${AlertNotice} from=${linked} />
    <${Tiles} ...${{ type, firing, holds, held, agents, rate, usage, status }} />
    <${Alerts} firing=${firing} scope=${scope} inRange=${params.alerts === "all"} />
    ${held?.length > 0 && html`<${Held} agents=${held} type=${type} />`}
    <${Rate} from=${rate} isLive=${!params.until} />
    <${Usage} scope=${scope} params=${params} />
    <${Rankings} scope=${scope} />
    <${Agents} params=${params} held=${held ?? []} />
  `;
}

function Tiles({ type, firing, holds, held, agents, rate, usage, status }) {
  const alerts = firing.data?.counts;
  const disobeying = held?.filter((each) => each.status === "not_listening").length;
  const mutations = rate.data?.rows.reduce((sum, row) => sum + row.mutations, 0);
  const lag = status && Math.max(0, ...Object.values(status.parts).map((part) => part.lag ?? 0));
  const used = usage.data && (usage.data.rows[0] ?? { cost_usd: null, runs: 0, failed_runs: 0 });
  const tokens = used && (used.input_tokens ?? 0) + (used.output_tokens ?? 0);
  return html`<div class="tiles">
    <${Tile} name="Firing alerts" from=${firing} value=${alerts?.firing} tone=${alerts?.firing ? "bad" : "good"}
      note=${alerts?.firing > 0 && `${number(alerts.unhandled)} unhandled`} href=${link("/alerts", { type })} />
    <${Tile} name="Paused or stopped" from=${holds} value=${held?.length} tone=${held?.length ? "warn" : ""}
      note=${disobeying > 0 && `${number(disobeying)} not listening`}
      href=${link("/directives", { tab: "agents", search: type })} />
    <${Tile} name="Agents" from=${agents} value=${agents.data?.total} />
    <${Tile} name="Mutations in range" from=${rate} value=${mutations} />
    <${Tile} name="Cost in range" from=${usage} value=${used && cost(used)}
      note=${used?.unpriced ? `${counted(used.unpriced, "call")} without a price` : tokens > 0 && counted(tokens, "token")} />
    <${Tile} name="Failed runs in range" from=${usage} value=${used?.failed_runs} tone=${used?.failed_runs ? "bad" : ""}
      note=${used && `of ${counted(used.runs, "run")}`} />
    <${Tile} name="Pipeline lag, records" value=${lag} tone=${lag > LAG_WARNING_RECORDS ? "warn" : ""} />
  </div>`;
}

// `from` is what useApi() returned. A figure that is old, or is for other filters, is dimmed.
function Tile({ name, from: { error, stale } = {}, value, tone, note, href }) {
  const Tag = href ? "a" : "div";
  return html`<${Tag} class=${classes("card tile", (stale || error) && "stale")} href=${href} title=${error?.message}>
    <span class="faint">${name}</span>
    <strong class=${value === undefined ? "faint" : tone}>${typeof value === "number" ? number(value) : (value ?? "…")}</strong>
    <small class="faint">${error ? "could not be refreshed" : note}</small>
  <//>`;
}
