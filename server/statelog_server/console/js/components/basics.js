// Small parts that every page uses. Text only ever enters the page as text nodes and attributes.

import { age, cutMiddle, isUnknownTime, moment } from "../lib/format.js";
import { html } from "../lib/preact.js";
import { agentLink } from "../lib/route.js";

const AGO_SECONDS_MAX = 30 * 86400;

// The tones are good, warn, bad, accent and faint.
export function Badge({ tone = "faint", title, children }) {
  return html`<span class="badge ${tone}" title=${title}>${children}</span>`;
}

export function Problem({ error }) {
  return html`<div class="notice" role="alert">${error.message}</div>`;
}

export function Notice({ tone = "warn", children }) {
  return html`<div class="notice notice-${tone}" role="status">${children}</div>`;
}

export function Card({ title, tools, children }) {
  return html`
    <section class="card" aria-label=${title}>
      <div class="row"><h2 class="grow">${title}</h2>${tools}</div>
      ${children}
    </section>
  `;
}

export function PageHeading({ title, children }) {
  return html`<div class="row"><h1 class="grow">${title}</h1>${children}</div>`;
}

// Each tab is {label, href, current}.
export function Tabs({ label, tabs }) {
  const tab = ({ label, href, current }) =>
    html`<a key=${label} href=${href} aria-current=${current ? "page" : null}>${label}</a>`;
  return html`<nav class="tabs" aria-label=${label}>${tabs.map(tab)}</nav>`;
}

// Further properties become parameters of the agent's page, such as `path`.
export function AgentLink({ id, version, length = 60, ...more }) {
  return html`<a href=${agentLink(id, version, more)} title=${id}>${cutMiddle(id, length)}</a>`;
}

export function Ago({ time }) {
  if (isUnknownTime(time)) return html`<span class="faint">time unknown</span>`;
  const seconds = (Date.now() - Date.parse(time)) / 1000;
  const text = seconds < -5 || seconds > AGO_SECONDS_MAX ? time.slice(0, 10) : `${age(seconds)} ago`;
  return html`<time title=${moment(time)}>${text}</time>`;
}
