import { html, useState } from "../vendor/preact-htm.js";
import { Exact, useApi } from "./api.js";
import { Blame, Difference, Landmarks, Mutation } from "./details.js";
import { Directives } from "./directives.js";
import { amend, changed, link } from "./route.js";
import { Records, Scrubber } from "./timeline.js";
import { Tree, valueAt } from "./tree.js";
import { AlertNotice, Badge, Card, Loaded, Problem, cut, number } from "./ui.js";

// A longer history is verified only on request.
const VERIFIED_AT_ONCE = 5000;
const RECORDS_PAGE = 20;
const scrubbed = { settleMs: 60 };

export function Agent({ params }) {
  const summary = useApi("v1/agent", { agent: params.id ?? "" }, { every: 3 });
  if (!summary.data) return html`<${Loaded} from=${summary} />`;
  return html`${summary.error && html`<${Problem} error=${summary.error} />`}<${Known} agent=${summary.data} params=${params} />`;
}

function Known({ agent, params }) {
  const id = agent.agent_id;
  const version = params.version ? parseInt(params.version) || 0 : agent.version;
  const alerts = useApi("v1/alerts", { agent: id, limit: 100 }, { every: 5 }).data?.alerts ?? [];
  const alert = useApi(params.alert && "v1/alerts", { id: params.alert }, { every: 5 });
  const page = Math.floor(version / RECORDS_PAGE) * RECORDS_PAGE;
  const range = { first: Math.max(0, page - 10), last: Math.min(agent.version, page + RECORDS_PAGE + 10) };
  const log = useApi("v1/log", { agent: id, ...range }, scrubbed);
  const state = useApi("v1/state", { agent: id, version }, { ...scrubbed, exact: true });
  const difference = useApi(params.from && "v1/diff", { agent: id, from: params.from, to: version, old: true }, { ...scrubbed, exact: true });

  // From an alert, the state just before is shown as well.
  const earlier = params.from ? difference.data?.from : params.alert && version > agent.first_version ? version - 1 : undefined;
  const before = useApi(earlier !== undefined && "v1/state", { agent: id, version: earlier }, { ...scrubbed, exact: true });
  const recordAt = (wanted) => log.data?.records.find((record) => record.version === wanted);
  const steps = (params.from ? difference.data?.patch : recordAt(state.data?.version)?.ops) ?? [];
  const tree = (found, absent, title) => html`<div>
    <${Loaded} from=${found}>${(data) => html`
      ${title && html`<p class="faint">${title}, version ${data.version}</p>`}
      <div class="scroll tall"><${Tree} value=${data.state} chosen=${params.path} onChoose=${(path) => (location.hash = changed({ path }))}
        marked=${steps.filter((step) => step.op !== absent).map((step) => step.path)} touched=${steps.map((step) => step.path)} /></div>
    `}<//>
  </div>`;
  const chosen = params.path !== undefined && state.data && valueAt(state.data.state, params.path);
  const compare = html`<input aria-label="Compare with" placeholder="Compare with a version" size="20" value=${params.from ?? ""}
    onChange=${(event) => amend({ from: event.target.value.trim() || null })} />`;

  return html`
    <div class="row">
      <h1>${id}</h1>
      ${agent.agent_type && html`<a href=${link("/", { type: agent.agent_type })}><${Badge} tone="message">${agent.agent_type}<//></a>`}
      ${Object.entries(agent.tags ?? {}).map((pair) => html`<${Badge}>${cut(pair.join("="), 60)}<//>`)}
      ${agent.ended && html`<${Badge}>ended<//>`}
      <span class="grow" />
      <${Verification} agent=${agent} />
    </div>
    <${AlertNotice} from=${alert} />
    <${Directives} target=${{ agent: id }} version=${version} />
    <${Scrubber} agent=${agent} version=${version} alerts=${alerts} following=${!params.version} />
    <div class="agent-columns">
      <div class="stack"><${Landmarks} agent=${agent} alerts=${alerts} /><${Records} from=${log} version=${version} /></div>
      <${Card} title="State" tools=${compare}>
        <div class="trees">
          ${earlier !== undefined && tree(before, "add", params.from ? "Compared with" : "Just before")}
          ${tree(state, "remove", earlier !== undefined && (params.from ? "Chosen" : "After"))}
        </div>
      <//>
      <div class="stack">
        ${params.from && html`<${Difference} from=${difference} />`}
        ${recordAt(version) && html`<${Mutation} id=${id} record=${recordAt(version)} />`}
        ${params.path !== undefined && html`<${Blame} key=${params.path} id=${id} path=${params.path} version=${version} numeric=${typeof chosen === "number" || chosen instanceof Exact} />`}
      </div>
    </div>
  `;
}

function Verification({ agent }) {
  const [round, setRound] = useState(agent.version - agent.first_version <= VERIFIED_AT_ONCE ? 1 : 0);
  const { data, error, stale } = useApi(round && "v1/verify", { agent: agent.agent_id, round });
  const problem = error ?? data?.problems[0];
  if (!round) return html`<button onClick=${() => setRound(1)}>Verify the chain</button>`;
  if (stale) return html`<${Badge}>Verifying…<//>`;
  const { records, unsealed_records: unsealed } = data?.counts ?? {};
  return html`<button class="plain" title="Verify again" onClick=${() => setRound(round + 1)}>
    ${problem
      ? html`<${Badge} tone="bad">Not intact: ${problem.message}<//>`
      : html`<${Badge} tone="good">✓ ${number(records)} records intact, ${number(records - unsealed)} sealed<//>`}
  </button>`;
}
