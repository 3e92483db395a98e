// An agent as a conversation. Choosing a step puts its version into the address.

import { Card, Problem } from "../../components/basics.js";
import { classes, counted, number } from "../../lib/format.js";
import { html, useMemo, useRef } from "../../lib/preact.js";
import { amend, link } from "../../lib/route.js";
import { Step } from "./step.js";
import { isAtEnd, usePlace } from "./use-place.js";
import { useSteps } from "./use-steps.js";
import { Usage } from "./values.js";

export function ConversationView({ agent, version, params }) {
  const box = useRef();
  const wanted = params.version ? Math.max(0, version) : undefined;
  const found = useSteps(agent, wanted, () => isAtEnd(box.current));
  const { steps, first, last, loading } = found;
  const chosen = first <= wanted && wanted <= last ? stepAt(steps, wanted)?.version : undefined;
  const midway = steps?.find((step) => step.version <= wanted && wanted < step.last_version);
  const toEnd = usePlace(box, chosen, wanted === undefined && found.isLive && !found.hasLater);

  function follow() {
    amend({ version: null });
    if (found.hasLater) found.latest();
    toEnd();
  }

  function start() {
    amend({ version: agent.first_version });
    box.current?.scrollTo({ top: 0 });
  }

  const tools = html`
    ${steps && html`<${Totals} steps=${steps} isWhole=${!found.hasEarlier && !found.hasLater} />`}
    <a title="Compare with another run" href=${link("/compare", { a: agent.agent_id })}>Compare</a>
    <button type="button" onClick=${start}>Start</button>
    <button type="button" onClick=${follow}>Latest, v${agent.version}</button>
  `;
  const pager = (label, onClick) =>
    html`<button type="button" class="more-steps" disabled=${loading === "open"} onClick=${onClick}>${label}</button>`;
  const beginning = found.hasEarlier
    ? pager("Earlier steps", found.earlier)
    : first > 0 && html`<p class="faint">The versions before ${number(first)} have expired.</p>`;
  const hasChanges = steps?.some((step) => step.changes.length);
  const row = (step) =>
    html`<${SteadyStep} key=${step.version} step=${step} agentId=${agent.agent_id} isChosen=${step.version === chosen} />`;
  const list = () => html`
    <div class=${classes("conversation", hasChanges && "with-changes", loading === "open" && "stale")} ref=${box}>
      <div>${beginning}</div>
      <ol>${steps.map(row)}</ol>
      ${!steps.length && html`<p class="faint">Nothing was said or changed in these versions.</p>`}
      ${found.hasLater && pager("Later steps", found.later)}
    </div>
  `;
  return html`
    <${Card} title="Conversation" tools=${tools}>
      ${found.error && html`<${Problem} error=${found.error} />`}
      ${wanted > agent.version && html`<p class="warn">There is no version ${number(wanted)} yet.</p>`}
      ${midway && html`<p class="warn">Version ${wanted} is part-way through the marked step, which is shown as of version ${midway.last_version}.</p>`}
      ${steps ? list() : !found.error && html`<p class="faint loading">Loading…</p>`}
    <//>
  `;
}

// The page is drawn at each refresh, and a step only when it has changed.
const SteadyStep = (props) => useMemo(() => html`<${Step} ...${props} />`, [props.step, props.isChosen]);

// A version that only brought a tool's result belongs to the step that called the tool.
function stepAt(steps, version) {
  const earlier = steps.filter((step) => step.version <= version);
  if (earlier.at(-1)?.last_version >= version) return earlier.at(-1);
  const ends = (step) => step.items.some((item) => item.last_version === version);
  return earlier.findLast(ends) ?? earlier.at(-1) ?? steps[0];
}

function Totals({ steps, isWhole }) {
  const items = steps.flatMap((step) => step.items).filter((item) => item.kind !== "run");
  const usage = {};
  for (const name of ["input_tokens", "output_tokens", "cost_usd"]) {
    const known = items.map((item) => item.usage?.[name]).filter((figure) => figure !== undefined);
    if (known.length) usage[name] = known.reduce((sum, figure) => sum + figure);
  }
  const tools = items.filter((item) => item.kind === "tool_call").length;
  const errors = items.filter((item) => item.error).length;
  return html`
    <span class="usage faint">${!isWhole && "In the steps loaded: "}${tools > 0 && counted(tools, "tool call")}</span>
    ${errors > 0 && html`<span class="usage bad">${counted(errors, "error")}</span>`}
    <${Usage} usage=${usage} />
  `;
}
