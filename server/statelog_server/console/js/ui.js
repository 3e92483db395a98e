// Small parts that every page uses. Text only ever enters the page as text nodes and attributes.

import { html } from "../vendor/preact-htm.js";
import { Exact } from "./api.js";
import { agentLink, link } from "./route.js";

export const number = (value) => value.toLocaleString("en", { maximumFractionDigits: 2 });
export const cut = (text, length = 200) => (text.length > length ? `${text.slice(0, length)}…` : text);
export const moment = (time) => `${time.slice(0, 23).replace("T", " ")} UTC`;

export function spelled(value) {
  if (value instanceof Exact) return value.source;
  if (value === null || typeof value !== "object") return JSON.stringify(value);
  if (Array.isArray(value)) return `[${value.map(spelled).join(", ")}]`;
  return `{${Object.entries(value).map(([key, item]) => `${JSON.stringify(key)}: ${spelled(item)}`).join(", ")}}`;
}

export function Ago({ time }) {
  const seconds = (Date.now() - Date.parse(time)) / 1000;
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= size) ?? [1, "s"];
  const text = seconds < -5 || seconds > 30 * 86400 ? time.slice(0, 10) : `${Math.max(0, Math.floor(seconds / size))} ${unit} ago`;
  return html`<time title=${moment(time)}>${time.startsWith("1970-01-01T00:00:00") ? "unknown" : text}</time>`;
}

export const Badge = ({ tone = "faint", title, children }) => html`<span class="badge ${tone}" title=${title}>${children}</span>`;
export const Problem = ({ error }) => html`<div class="notice" role="alert">${error.message}</div>`;
export const AgentLink = ({ id, version }) => html`<a href=${agentLink(id, version)}>${cut(id, 80)}</a>`;

export function Card({ title, tools, children }) {
  return html`<section class="card" aria-label=${title}>
    <div class="row"><h2 class="grow">${title}</h2>${tools}</div>
    ${children}
  </section>`;
}

// Shows what useApi() returned: its error, and its data through a function.
export function Loaded({ from: { data, error, stale }, children }) {
  return html`${error && html`<${Problem} error=${error} />`}
    ${data === undefined ? !error && html`<p class="faint">Loading…</p>` : html`<div class=${stale ? "stale" : ""}>${children(data)}</div>`}`;
}

// Each column is [heading, function of a row, class].
export function Table({ columns, rows, empty, tall }) {
  if (!rows.length) return html`<p class="faint">${empty}</p>`;
  return html`<div class="scroll ${tall ? "tall" : ""}"><table>
    <thead><tr>${columns.map(([name, , style]) => html`<th class=${style}>${name}</th>`)}</tr></thead>
    <tbody>${rows.map((row) => html`<tr>${columns.map(([, cell, style]) => html`<td class=${style}>${cell(row)}</td>`)}</tr>`)}</tbody>
  </table></div>`;
}

// Old and new values as JSON text. Either may be absent.
export function OldNew({ before, after }) {
  const has = (text) => text !== undefined && text !== null;
  return html`${has(before) && html`<del>${cut(before, 400)}</del>`}${has(before) && has(after) && " → "}${has(after) && html`<ins>${cut(after, 400)}</ins>`}`;
}

export const causeName = (cause) => [cause.kind, cause.name, cause.id && `(${cause.id})`].filter(Boolean).join(" ");

export function alertLink(alert) {
  if (!alert.agent_id) return link("/", { type: alert.agent_type, alert: alert.id });
  return agentLink(alert.agent_id, alert.version, { alert: alert.id });
}

export function AlertStatus({ alert }) {
  return html`<${Badge} tone=${{ firing: "bad", pending: "warn", resolved: "good" }[alert.status]}>${alert.status}<//>`;
}

export function AlertNotice({ from }) {
  const alert = from.data?.alerts[0];
  if (!alert) return from.data ? html`<div class="notice">That alert is not stored. It may have been erased.</div>` : null;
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
