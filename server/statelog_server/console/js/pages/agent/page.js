import { Badge, Problem, Tabs } from "../../components/basics.js";
import { Directives } from "../../components/directives.js";
import { Loaded, Outdated } from "../../components/loaded.js";
import { cutMiddle } from "../../lib/format.js";
import { html } from "../../lib/preact.js";
import { changed, link } from "../../lib/route.js";
import { useApi } from "../../lib/use-api.js";
import { branchOf } from "./branches.js";
import { LinkedAlert } from "./linked-alert.js";
import { chosenTab, tabsOf } from "./tabs.js";
import { Verification } from "./verification.js";

export function AgentPage({ params }) {
  const summary = useApi("v1/agent", { agent: params.id ?? "" }, { every: 3 });
  if (!summary.data) return html`<${Loaded} from=${summary} />`;
  if (!/^\d*$/.test(params.version ?? "")) {
    const message = `The address names the version "${params.version}", but a version is a whole number.`;
    return html`<${Problem} error=${{ message }} /><a href=${changed({ version: null })}>Show the latest</a>`;
  }
  return html`${summary.error && html`<${Outdated} ...${summary} />`}<${Known} agent=${summary.data} params=${params} />`;
}

function Known({ agent, params }) {
  const id = agent.agent_id;
  const version = params.version
    ? Number(params.version)
    : (branchOf(agent, params)?.last_version ?? agent.version);
  const tabs = tabsOf(agent);
  const tab = chosenTab(tabs, params);
  const links = tabs.map((each) => ({
    label: each.label,
    href: changed({ tab: each.name, writer: null }),
    current: each === tab,
  }));
  return html`
    <div class="row">
      <h1>${id}</h1>
      ${agent.agent_type && html`<a href=${link("/", { type: agent.agent_type })}><${Badge} tone="accent">${agent.agent_type}<//></a>`}
      ${Object.entries(agent.tags ?? {}).map((pair) => html`<${Badge} title=${pair.join("=")}>${cutMiddle(pair.join("="))}<//>`)}
      ${agent.ended && html`<${Badge}>ended<//>`}
      <span class="grow" />
      <${Verification} agent=${agent} />
    </div>
    ${params.alert && html`<${LinkedAlert} id=${params.alert} agentId=${id} />`}
    ${params.writer === undefined && html`<${Directives} target=${{ agent: id }} version=${version} />`}
    ${tabs.length > 1 && html`<${Tabs} label="Views" tabs=${links} />`}
    <${tab.View} agent=${agent} version=${version} params=${params} />
  `;
}
