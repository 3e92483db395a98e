// An alert's link, its status, and the notice that a link to it opens.

import { html } from "../lib/preact.js";
import { agentLink, link } from "../lib/route.js";
import { AgentLink, Ago, Badge } from "./basics.js";

export function alertLink(alert) {
  if (!alert.agent_id) return link("/", { type: alert.agent_type, alert: alert.id });
  return agentLink(alert.agent_id, alert.version, { alert: alert.id });
}

export function AlertStatus({ alert }) {
  return html`<${Badge} tone=${{ firing: "bad", pending: "warn", resolved: "good" }[alert.status]}>${alert.status}<//>`;
}

export function AlertNotice({ from }) {
  const alert = from.data?.alerts[0];
  if (!alert)
    return from.data
      ? html`<div class="notice">That alert is not stored. It may have been erased.</div>`
      : null;
  return html`<div class="notice" role="status">
    <div class="row">
      <strong>${alert.rule}</strong><${AlertStatus} alert=${alert} />
      <span class="faint">began ${alert.agent_id && `at version ${alert.version}, `}<${Ago} time=${alert.started} /></span>
      ${alert.related.map((id) => html`<span>with <${AgentLink} id=${id} /></span>`)}
    </div>
    <div>${alert.summary}</div>
    ${alert.outcome_note && html`<div>${alert.outcome_note} ${alert.directive && html`<a href=${link("/directives", { id: alert.directive })}>See the directive</a>`}</div>`}
    ${Object.entries(JSON.parse(alert.values)).map(([name, value]) => html`<div><span class="faint">${name}:</span> ${JSON.stringify(value)}</div>`)}
    ${alert.acknowledged_by && html`<div>Acknowledged by ${alert.acknowledged_by}: ${alert.acknowledged_reason}</div>`}
    ${alert.silenced_by.length > 0 && html`<div>Its notifications are silenced.</div>`}
    ${Object.entries(alert.annotations).map(([name, text]) => html`<div><span class="faint">${name}:</span> ${text}</div>`)}
  </div>`;
}
