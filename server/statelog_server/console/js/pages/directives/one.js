// One directive with its agents. A notification of a hold on a family, a type or a tag leads here.

import { AgentLink, Ago, Card } from "../../components/basics.js";
import {
  ActionBadge,
  Author,
  isHold,
  Obedience,
  ObedienceCounts,
  ObedienceInWords,
  Target,
} from "../../components/directive.js";
import { Loaded } from "../../components/loaded.js";
import { number } from "../../lib/format.js";
import { html } from "../../lib/preact.js";
import { link } from "../../lib/route.js";
import { useApi } from "../../lib/use-api.js";
import { PagedTable, ReleaseAgent, ReleaseButton } from "./lists.js";

const AGENTS_MAX = 1000;

export function OneDirective({ params, ask, round }) {
  const found = useApi(
    "v1/directives",
    { id: params.id, agents_limit: AGENTS_MAX },
    { every: 2, watch: round },
  );
  const details = ({ directives: [directive] }) => html`<div class="stack">
    <${Summary} directive=${directive} ask=${ask} />
    <${Agents} ...${{ directive, params, ask, round }} />
  </div>`;
  return html`<${Loaded} from=${found}>${details}<//>`;
}

function Summary({ directive, ask }) {
  const release = directive.standing && html`<${ReleaseButton} directive=${directive} ask=${ask} />`;
  return html`<${Card} title="This directive" tools=${release}>
    <dl>
      <dt>Order</dt><dd><${ActionBadge} directive=${directive} /> of <${Target} directive=${directive} /></dd>
      <dt>By</dt><dd><${Author} directive=${directive} />, <${Ago} time=${directive.time} /></dd>
      <dt>Reason</dt><dd>${directive.reason || "None was given."}</dd>
      <dt>Now</dt><dd>${directive.standing ? "It stands." : html`<${Ending} id=${directive.ended_by} />`}</dd>
    </dl>
  <//>`;
}

function Ending({ id }) {
  const release = useApi(id && "v1/directives", { id, agents_limit: 0 }).data?.directives[0];
  if (!release) return "It no longer stands.";
  return html`
    <a href=${link("/directives", { id })}>Released</a> by ${release.author}, <${Ago} time=${release.time} />
    ${release.reason && `: ${release.reason}`}
  `;
}

function Agents({ directive, params, ask, round }) {
  const total = Object.values(directive.counts).reduce((sum, count) => sum + count, 0);
  const exempts = directive.standing && isHold(directive) && directive.target_kind !== "agent";
  const columns = [
    ["Agent", (it) => html`<${AgentLink} id=${it.agent} length=${100} />`, "subject"],
    ["Type", (it) => it.type],
    ["Status", (it) => html`<${Obedience} status=${it.status} />`],
    ["Which means", (it) => html`<${ObedienceInWords} answer=${it} />`, "wide"],
    [
      "",
      (it) => exempts && html`<${ReleaseAgent} agent=${it.agent} hold=${directive} ask=${ask} />`,
      "buttons",
    ],
  ];
  const empty = directive.standing
    ? "It binds no agent now, and will bind any that starts."
    : "No agent answered it.";
  return html`<${Card} title="Its agents" tools=${html`<${ObedienceCounts} directive=${directive} />`}>
    <${PagedTable} ...${{ columns, params, round, empty }} rows=${directive.agents} rowKey=${(it) => it.agent} />
    ${total > AGENTS_MAX && html`<p class="faint">The ${number(AGENTS_MAX)} most urgent of ${number(total)} are listed.</p>`}
  <//>`;
}
