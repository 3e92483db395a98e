// The panels beside an agent's state.

import { AlertStatus, alertLink } from "../../components/alert.js";
import { AgentLink, Ago, Card, OldNew, Problem } from "../../components/basics.js";
import { Chart } from "../../components/chart.js";
import { Loaded } from "../../components/loaded.js";
import { causeName, cut, moment, number } from "../../lib/format.js";
import { spelled } from "../../lib/json.js";
import { html, useMemo } from "../../lib/preact.js";
import { amend, changed, link } from "../../lib/route.js";
import { useApi } from "../../lib/use-api.js";

const CHANGES_SHOWN = 50;

function Changes({ changes }) {
  return html`<div class="scroll">
    ${changes.slice(0, CHANGES_SHOWN).map(
      ({ op, path, before, after }) => html`
      <div class="entry"><span class="faint">${op}</span> <code>${cut(path) || "the whole state"}</code><br /><${OldNew} before=${before} after=${after} /></div>`,
    )}
    ${changes.length > CHANGES_SHOWN && html`<p class="faint">And ${number(changes.length - CHANGES_SHOWN)} more.</p>`}
  </div>`;
}

const both = (change, after) => ({
  before: "old" in change ? spelled(change.old) : null,
  after: after in change ? spelled(change[after]) : null,
});

export function Mutation({ id, record }) {
  const { cause } = record;
  const facts = [
    ["Time", record.time_unknown ? "unknown" : moment(record.time)],
    ["Kind", record.kind !== "mutate" && record.kind],
    ["Intent", cut(record.intent, 1000)],
    ["Cause", cause && cut(causeName(cause))],
    ["Input", cause?.input && html`<div class="scroll"><code>${cut(cause.input, 4000)}</code></div>`],
    ["Error", cause?.error && html`<pre class="bad scroll">${cut(cause.error, 32000)}</pre>`],
    [
      "From",
      record.parents.length > 0 &&
        record.parents.map(
          (each) =>
            html`<div><${AgentLink} id=${each.agent_id} version=${each.version} /> v${each.version}</div>`,
        ),
    ],
    ["Trace", record.trace_id && html`<code>${record.trace_id}</code>`],
    ["Delivered by", record.principal !== "anonymous" && record.principal],
    ["Hash", html`<code title=${record.hash}>${record.hash.slice(0, 16)}</code>`],
  ];
  const graph = html`<a href=${link("/graph", { agent: id, version: record.version })}>Why, and what it reached</a>`;
  return html`<${Card} title=${`Mutation ${record.version}`} tools=${graph}>
    ${record.problem && html`<${Problem} error=${record.problem} />`}
    <dl>${facts.filter(([, value]) => value).map(([name, value]) => html`<dt>${name}</dt><dd>${value}</dd>`)}</dl>
    <${Changes} changes=${record.ops.map((op) => ({ ...op, before: op.old, after: op.new }))} />
  <//>`;
}

export function Difference({ from }) {
  return html`<${Card} title="Difference" tools=${html`<a href=${changed({ from: null })}>Close</a>`}>
    <${Loaded} from=${from}>${(found) => html`
      <p class="faint">From version ${found.from} to ${found.to}${found.patch.length ? "" : ", the state is the same"}.</p>
      <${Changes} changes=${found.patch.map((step) => ({ ...step, ...both(step, "value") }))} />
    `}<//>
  <//>`;
}

export function Blame({ id, path, version, numeric }) {
  const found = useApi(
    "v1/blame",
    { agent: id, path, version, limit: CHANGES_SHOWN },
    { exact: true, settleMs: 200 },
  );
  return html`<${Card} title="Blame" tools=${html`<code>${cut(path, 40)}</code><a href=${changed({ path: null })}>Close</a>`}>
    ${numeric && html`<${Series} id=${id} path=${path} />`}
    <${Loaded} from=${found}>${({ changes, next }) => html`<div class="scroll">
      ${changes.map(
        (change) => html`<div class="entry">
        <a href=${changed({ version: change.version, path: change.path })}>v${change.version}</a> ${cut(change.intent || change.kind)}
        <span class="faint"> ${change.cause && `← ${cut(causeName(change.cause))} `}<${Ago} time=${change.time} /></span><br />
        <${OldNew} ...${both(change, "new")} />
      </div>`,
      )}
      ${!changes.length && html`<p class="faint">Nothing up to this version changed it.</p>`}
      ${next && html`<a href=${changed(next)}>Earlier changes</a>`}
    </div>`}<//>
  <//>`;
}

function Series({ id, path }) {
  const found = useApi("v1/series", { agent: id, path, points: 300 });
  const points = found.data?.points ?? [];
  const banded = found.data?.versions_per_point > 1;
  const fields = banded ? ["max", "min"] : ["value"];
  const seconds = ({ time }) => Date.parse(`${time.slice(0, 19)}Z`) / 1000 + Number(time.slice(19, -1));
  const data = useMemo(
    () => [points.map(seconds), ...fields.map((field) => points.map((point) => point[field]))],
    [found.data],
  );
  return html`<${Loaded} from=${found}>${() =>
    data[0].at(-1) > data[0][0] &&
    html`
    <${Chart} stepped names=${fields} data=${data} height=${160} onPoint=${(at) => amend({ version: points[at].version })} />`}
  <//>`;
}

export function Landmarks({ agent, alerts }) {
  const at = (version) => html`<a href=${changed({ version })}>v${version}</a>`;
  const entries = [
    ...alerts.map(
      (alert) =>
        html`<a href=${alertLink(alert)}>v${alert.version}</a> ${alert.rule} <${AlertStatus} alert=${alert} />`,
    ),
    ...agent.branches.map(
      (each) =>
        html`${at(Math.min(each.first_version, agent.version))} <span class="warn">Branch</span> of ${number(each.records)} by writer <code>${each.writer}</code>: ${each.reason}`,
    ),
    ...agent.checkpoints
      .slice(-CHANGES_SHOWN)
      .reverse()
      .map((each) => html`${at(each.version)} <span class="good">Checkpoint</span> ${cut(each.name)}`),
  ];
  return (
    entries.length > 0 &&
    html`<${Card} title="Alerts and checkpoints">
    <div class="scroll">${entries.map((entry) => html`<div class="entry">${entry}</div>`)}</div>
  <//>`
  );
}
