import { AlertNotice } from "../../components/alert.js";
import { Badge, Problem, Tabs } from "../../components/basics.js";
import { Directives } from "../../components/directives.js";
import { Loaded } from "../../components/loaded.js";
import { cut, number } from "../../lib/format.js";
import { html, useState } from "../../lib/preact.js";
import { changed, link } from "../../lib/route.js";
import { useApi } from "../../lib/use-api.js";
import { chosenTab, tabsOf } from "./tabs.js";

// A longer history is verified only on request.
const VERIFIED_AT_ONCE = 5000;

export function AgentPage({ params }) {
  const summary = useApi("v1/agent", { agent: params.id ?? "" }, { every: 3 });
  if (!summary.data) return html`<${Loaded} from=${summary} />`;
  return html`${summary.error && html`<${Problem} error=${summary.error} />`}<${Known} agent=${summary.data} params=${params} />`;
}

function Known({ agent, params }) {
  const id = agent.agent_id;
  const version = params.version ? parseInt(params.version, 10) || 0 : agent.version;
  const alert = useApi(params.alert && "v1/alerts", { id: params.alert }, { every: 5 });
  const tabs = tabsOf(agent);
  const tab = chosenTab(tabs, params);
  const links = tabs.map((each) => ({
    label: each.label,
    href: changed({ tab: each.name }),
    current: each === tab,
  }));
  return html`
    <div class="row">
      <h1>${id}</h1>
      ${agent.agent_type && html`<a href=${link("/", { type: agent.agent_type })}><${Badge} tone="accent">${agent.agent_type}<//></a>`}
      ${Object.entries(agent.tags ?? {}).map((pair) => html`<${Badge}>${cut(pair.join("="), 60)}<//>`)}
      ${agent.ended && html`<${Badge}>ended<//>`}
      <span class="grow" />
      <${Verification} agent=${agent} />
    </div>
    <${AlertNotice} from=${alert} />
    <${Directives} target=${{ agent: id }} version=${version} />
    ${tabs.length > 1 && html`<${Tabs} label="Views" tabs=${links} />`}
    <${tab.View} agent=${agent} version=${version} params=${params} />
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
    ${
      problem
        ? html`<${Badge} tone="bad">Not intact: ${problem.message}<//>`
        : html`<${Badge} tone="good">✓ ${number(records)} records intact, ${number(records - unsealed)} sealed<//>`
    }
  </button>`;
}
