// The parts of one directive that several pages show.

import { number } from "../lib/format.js";
import { html } from "../lib/preact.js";
import { agentLink, link } from "../lib/route.js";
import { useApi } from "../lib/use-api.js";
import { AgentLink, Badge } from "./basics.js";
import { kindName } from "./order.js";

// What an agent has done about a directive: [label, tone, meaning].
const OBEDIENCE = {
  obeyed: ["obeyed", "good", "It has logged that it obeys."],
  heard: ["heard", "warn", "It has been told, and has not reached a guard since. It may be in a long call."],
  not_listening: [
    "not listening",
    "bad",
    "It goes on writing, and has not asked for orders. It probably never guards, so end it by other means.",
  ],
  idle: ["idle", "faint", "It has neither asked nor written since. Its process may be gone."],
  not_started: ["not started", "faint", "It has no record yet."],
  ended: ["ended", "faint", "It has ended, and is bound if it is resumed."],
  refused: ["refused", "bad", "It could not roll back."],
};

export const isHold = (directive) => directive.action !== "release";

export function ActionBadge({ directive: { action, rollback_to: version, standing = true } }) {
  const tone = standing ? { pause: "warn", stop: "bad", release: "accent" }[action] : "faint";
  return html`<${Badge} tone=${tone}>${version === null ? action : `rollback to version ${version}`}<//>`;
}

export function Target({ directive: { target_kind: kind, target } }) {
  const agents = link("/", kind === "type" ? { type: target } : { search: target, show: "agents" });
  const isWide = kind === "type" || kind === "tag";
  return html`<span>
    ${kindName(kind)} ${isWide ? html`<a href=${agents}>${target}</a>` : html`<${AgentLink} id=${target} length=${100} />`}
  </span>`;
}

// A person, or a rule with a link to the alert that gave the order.
export function Author({ directive: { author, rule, alert } }) {
  if (!rule) return author;
  return html`the rule <a href=${link("/alerts", { id: alert, rule })}>${rule}</a>`;
}

export function Obedience({ status, count }) {
  const [label, tone, meaning] = OBEDIENCE[status];
  return html`<${Badge} tone=${tone} title=${meaning}>${count && `${number(count)} `}${label}<//>`;
}

// The numbers are left out where the directive is for one agent.
export function ObedienceCounts({ directive: { counts, target_kind: kind } }) {
  return Object.entries(counts).map(
    ([status, count]) => html`<${Obedience} status=${status} count=${kind === "agent" ? null : count} /> `,
  );
}

// `answer` is one of a directive's `agents`.
export function ObedienceInWords({ answer: { agent, status, version, detail } }) {
  const at = html`<a href=${agentLink(agent, version)}>version ${version}</a>`;
  if (status === "obeyed") return html`It obeyed at ${at}. ${detail}`;
  if (status === "refused") return html`It refused at ${at}: ${detail}`;
  return OBEDIENCE[status][2];
}

// Whether an agent is held in fact, or has only been ordered to be. `held` is from v1/directives/agents.
export function HeldBadge({ held: { status, directive } }) {
  const { action, reason } = directive;
  const text = status === "obeyed" ? { pause: "paused", stop: "stopped" }[action] : `told to ${action}`;
  return html`<${Badge} tone=${action === "stop" ? "bad" : "warn"} title=${reason}>${text}<//>`;
}

export const useHeldAgents = (watch) =>
  useApi("v1/directives/agents", { limit: 10_000 }, { every: 5, watch });
