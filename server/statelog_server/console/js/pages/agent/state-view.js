import { Card } from "../../components/basics.js";
import { Loaded } from "../../components/loaded.js";
import { Tree } from "../../components/tree.js";
import { Exact, valueAt } from "../../lib/json.js";
import { html } from "../../lib/preact.js";
import { amend, changed, go } from "../../lib/route.js";
import { useApi } from "../../lib/use-api.js";
import { Blame, Difference, Landmarks, Mutation } from "./details.js";
import { Records, Scrubber } from "./timeline.js";

const RECORDS_PAGE = 20;
const scrubbed = { settleMs: 60 };

export function StateView({ agent, version, params }) {
  const id = agent.agent_id;
  const alerts = useApi("v1/alerts", { agent: id, limit: 100 }, { every: 5 }).data?.alerts ?? [];
  const page = Math.floor(version / RECORDS_PAGE) * RECORDS_PAGE;
  const range = { first: Math.max(0, page - 10), last: Math.min(agent.version, page + RECORDS_PAGE + 10) };
  const log = useApi("v1/log", { agent: id, ...range }, scrubbed);
  const state = useApi("v1/state", { agent: id, version }, { ...scrubbed, exact: true });
  const difference = useApi(
    params.from && "v1/diff",
    { agent: id, from: params.from, to: version, old: true },
    { ...scrubbed, exact: true },
  );

  // From an alert, the state just before is shown as well.
  const earlier = params.from
    ? difference.data?.from
    : params.alert && version > agent.first_version
      ? version - 1
      : undefined;
  const before = useApi(
    earlier !== undefined && "v1/state",
    { agent: id, version: earlier },
    { ...scrubbed, exact: true },
  );
  const recordAt = (wanted) => log.data?.records.find((record) => record.version === wanted);
  const steps = (params.from ? difference.data?.patch : recordAt(state.data?.version)?.ops) ?? [];
  const tree = (found, absent, title) => html`<div>
    <${Loaded} from=${found}>${(data) => html`
      ${title && html`<p class="faint">${title}, version ${data.version}</p>`}
      <div class="scroll tall"><${Tree} value=${data.state} chosen=${params.path} onChoose=${(path) => go(changed({ path }))}
        marked=${steps.filter((step) => step.op !== absent).map((step) => step.path)} touched=${steps.map((step) => step.path)} /></div>
    `}<//>
  </div>`;
  const chosen = params.path !== undefined && state.data && valueAt(state.data.state, params.path);
  const compare = html`<input aria-label="Compare with" placeholder="Compare with a version" size="20" value=${params.from ?? ""}
    onChange=${(event) => amend({ from: event.target.value.trim() || null })} />`;

  return html`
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
