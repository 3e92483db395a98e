// The parts of one alert that several pages show, and the notice that a link to it opens.

import { cut, number } from "../lib/format.js";
import { parseExactly, spelled } from "../lib/json.js";
import { html, useEffect } from "../lib/preact.js";
import { agentLink, link } from "../lib/route.js";
import { Acknowledge, Silence, scopeOf, tagsText } from "./alert-dialogs.js";
import { AgentLink, Ago, Badge, Problem } from "./basics.js";
import { Operate, useConfirmations } from "./confirm.js";

const STATUS_TONES = { firing: "bad", pending: "warn", resolved: "good" };
const SEVERITY_TONES = new Map([
  ...["page", "critical", "error", "high"].map((name) => [name, "bad"]),
  ...["warning", "medium"].map((name) => [name, "warn"]),
]);
// What came of a rule's action. The others are "limited", "skipped" and "not_refused".
const DONE = ["paused", "stopped", "denied"];
const NOT_DONE = { pause: "not paused", stop: "not stopped", deny: "not denied" };

export function alertLink(alert) {
  if (!alert.agent_id) return link("/alerts", { id: alert.id });
  return agentLink(alert.agent_id, alert.version, { alert: alert.id });
}

// Whom an alert without an agent is about.
export const wideSubject = (alert) =>
  [alert.agent_type && `all ${alert.agent_type}`, tagsText(alert.tags)].filter(Boolean).join(", ") ||
  "the fleet";

export function AlertStatus({ alert }) {
  return html`<${Badge} tone=${STATUS_TONES[alert.status]}>${alert.status}<//>`;
}

export function Severity({ name }) {
  if (!name) return null;
  return html`<${Badge} tone=${SEVERITY_TONES.get(name.toLowerCase())} title="Severity">${cut(name, 30)}<//>`;
}

// What the rule's action did then. Whether the agent is still held is for its directive to say.
export function Outcome({ alert: { action, outcome, outcome_note: note, directive } }) {
  if (!outcome) return null;
  const [tone, text] = DONE.includes(outcome)
    ? ["accent", `was ${outcome}`]
    : ["warn", NOT_DONE[action] ?? outcome];
  const badge = html`<${Badge} tone=${tone} title=${note}>${text}<//>`;
  return directive ? html`<a href=${link("/directives", { id: directive })}>${badge}</a>` : badge;
}

export function Handled({ alert }) {
  return html`
    ${alert.acknowledged_at && html`<${Badge} tone="good">acknowledged<//> `}
    ${
      alert.silenced_by.length > 0 &&
      html`<a href=${link("/alerts", { tab: "silences" })}><${Badge}>silenced<//></a>`
    }
  `;
}

// `ask` is from useConfirmations().
export function AlertButtons({ alert, ask }) {
  const withdraw = Boolean(alert.acknowledged_at);
  return html`
    <${Operate} onClick=${() => ask(Acknowledge, { ids: [alert.id], withdraw })}>
      ${withdraw ? "Withdraw" : "Acknowledge"}
    <//>
    ${" "}<${Operate} onClick=${() => ask(Silence, { scopes: [scopeOf(alert)] })}>Silence<//>
  `;
}

// `from` is what useApi() returned for v1/alerts with one id.
export function AlertNotice({ from }) {
  const { ask, shown, round } = useConfirmations();
  useEffect(() => {
    if (round) from.reload();
  }, [round]);
  const alert = from.data?.alerts[0];
  if (!from.data) return from.error ? html`<${Problem} error=${from.error} />` : null;
  if (!alert) {
    return html`<div class="notice">That alert is not stored. It may have been erased, or be another team's.</div>`;
  }
  const values = Object.entries(parseExactly(alert.values)).map(([name, value]) => [name, spelled(value)]);
  const facts = [...values, ...Object.entries(alert.annotations)];
  return html`
    <div class="notice alert-notice ${alert.status}" role="status">
      <div class="row">
        <strong>${alert.rule}</strong><${AlertStatus} alert=${alert} />
        <${Severity} name=${alert.labels.severity} /><${Handled} alert=${alert} />
        <span class="faint">
          ${alert.agent_id ? `began at version ${alert.version}, ` : `on ${wideSubject(alert)}, began `}
          <${Ago} time=${alert.started} />
        </span>
        ${alert.related.map((id) => html`<span>with <${AgentLink} id=${id} /></span>`)}
        <span class="small-buttons"><${AlertButtons} alert=${alert} ask=${ask} /></span>
      </div>
      <div>${alert.summary}</div>
      ${facts.map(([name, text]) => html`<div><span class="faint">${name}:</span> ${text}</div>`)}
      ${alert.outcome_note && html`<div>${alert.outcome_note} <${DirectiveLink} id=${alert.directive} /></div>`}
      <${Acknowledgement} alert=${alert} />
    </div>
    ${shown}
  `;
}

function DirectiveLink({ id }) {
  return id ? html`<a href=${link("/directives", { id })}>See the directive</a>` : null;
}

export function Acknowledgement({ alert }) {
  if (!alert.acknowledged_at) return null;
  return html`<div class="faint">
    Acknowledged by ${alert.acknowledged_by}, <${Ago} time=${alert.acknowledged_at} />: ${alert.acknowledged_reason}
  </div>`;
}

// The counts of v1/alerts/groups, for one rule or for all.
export function AlertCounts({ counts }) {
  const shown = [
    ["unhandled", "bad"],
    ["firing", "faint"],
    ["pending", "warn"],
    ["resolved", "faint"],
    ["acknowledged", "good"],
    ["silenced", "faint"],
  ].filter(([name]) => counts[name] && !(name === "firing" && counts.firing === counts.unhandled));
  return html`
    ${shown.map(([name, tone]) => html`<${Badge} tone=${tone}>${number(counts[name])} ${name}<//>`)}
    ${
      counts.acted > 0 &&
      html`<${Badge} tone="accent" title="The rule paused or stopped an agent, or denied a call.">
        ${number(counts.acted)} acted on
      <//>`
    }
  `;
}

// `rules` is the answer of v1/rules.
export function RulesMistake({ rules }) {
  if (!rules?.error) return null;
  return html`
    <div class="notice notice-warn" role="status">
      <strong>${rules.file} was not loaded.</strong> The old rules, read <${Ago} time=${rules.loaded} />, are still${" "}
      <a href=${link("/alerts", { tab: "rules" })}>in force</a>.
      <div class="mono rules-mistake">${rules.error}</div>
    </div>
  `;
}
