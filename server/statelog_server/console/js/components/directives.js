// On an agent's page: what holds it, whether it obeys, and the buttons that pause, stop and release it.

import { html, useEffect, useState } from "../lib/preact.js";
import { current, link } from "../lib/route.js";
import { useApi } from "../lib/use-api.js";
import { Ago, Problem } from "./basics.js";
import { Operate, useConfirmations, WhyOff } from "./confirm.js";
import { ActionBadge, Author, isHold, Obedience, ObedienceInWords, Target } from "./directive.js";
import { agentTarget, Order, Rollback, targetName } from "./order.js";

const PAST_MAX = 10;

// `target` is {agent}, and `version` is the one on screen.
export function Directives({ target: { agent }, version }) {
  const { ask, shown, round } = useConfirmations();
  const { data, error } = useApi("v1/directives", { agent }, { every: 2, watch: round });
  const standing = data?.directives ?? [];
  const past = usePast(agent, standing, round);
  const holds = standing.filter(isHold);
  const [latest] = [...standing, ...past].sort((one, other) => other.time.localeCompare(one.time));
  const refusal = latest?.agents.find((answer) => answer.status === "refused");
  const cannot = [...standing, ...past].flatMap((each) => each.agents)[0]?.cannot_roll_back;
  const prevailing = holds.find((hold) => hold.action === "stop") ?? holds[0];
  const entry = (each) => html`<${Entry} key=${each.id} directive=${each} />`;

  return html`
    <section class="card agent-directives ${prevailing?.action ?? ""}" aria-label="Directives">
      <div class="row">
        <span class="grow">${data && html`<${Headline} hold=${prevailing} />`}</span>
        <${Buttons} ...${{ agent, version, standing, cannot, ask }} />
      </div>
      <${WhyOff} to="pause, stop or release" />
      ${error && html`<${Problem} error=${error} />`}
      ${refusal && html`<${Refusal} directive=${latest} answer=${refusal} isHeld=${holds.length > 0} />`}
      ${cannot && html`<p class="faint">It has said that it cannot roll back: ${cannot}</p>`}
      ${standing.map(entry)}
      ${past.length > 0 && html`<details><summary class="faint">Earlier orders</summary>${past.map(entry)}</details>`}
    </section>
    ${shown}
  `;
}

// The orders that no longer stand. They cost more to list, so they refresh often only while an answer is due.
function usePast(agent, standing, round) {
  const [isDue, setDue] = useState(false);
  const ids = standing.map((each) => each.id);
  const wanted = { agent, ended: true, limit: PAST_MAX };
  const { data } = useApi("v1/directives", wanted, { every: isDue ? 2 : 30, watch: [round, ...ids].join() });
  const past = data?.directives.filter((each) => !each.standing && !ids.includes(each.id)) ?? [];
  useEffect(() => setDue(Boolean(past[0]?.counts.heard || past[0]?.counts.idle)), [data]);
  return past;
}

function Headline({ hold }) {
  if (!hold) return html`<span class="faint">Nothing holds this agent.</span>`;
  const { action, counts } = hold;
  const done = { pause: "Paused", stop: "Stopped" }[action];
  const delay = counts.not_listening ? "but not listening" : "and has not obeyed yet";
  return html`<strong>${counts.obeyed ? done : `Told to ${action}, ${delay}`}</strong>`;
}

function Buttons({ agent, version, standing, cannot, ask }) {
  const holds = standing.filter(isHold);
  const order = (action, remark) => () => ask(Order, { action, targets: [agentTarget(agent)], remark });
  const wider = holds.find((hold) => hold.target_kind !== "agent");
  const exemption =
    wider && `Only this agent goes on. The ${wider.action} of ${targetName(wider)} stands for the others.`;
  const callOff = "The agent will not go back, and keeps the state that it has.";
  const onBranch =
    "writer" in current().params && "A rollback goes to a version of the main line, not of a branch.";
  return html`
    ${!holds.length && html`<${Operate} onClick=${order("pause")}>Pause<//>`}
    ${!holds.some((hold) => hold.action === "stop") && html`<${Operate} onClick=${order("stop")}>Stop<//>`}
    ${holds.length > 0 && html`<${Operate} onClick=${order("release", exemption)}>Release<//>`}
    ${standing.length > 0 && !holds.length && html`<${Operate} onClick=${order("release", callOff)}>Call off the rollback<//>`}
    <${Operate} obstacle=${onBranch || cannot} onClick=${() => ask(Rollback, { agent, version, holds })}>
      Roll back to version ${version}${holds.length > 0 && " and release"}
    <//>
  `;
}

function Refusal({ directive, answer, isHeld }) {
  return html`<div class="notice" role="alert">
    The agent has refused to go back to version ${directive.rollback_to}, and${" "}
    ${isHeld ? "stays held" : "goes on as it was"}: ${answer.detail}
  </div>`;
}

function Entry({ directive }) {
  const [answer] = directive.agents;
  return html`<div class="entry">
    <div class="row">
      <${ActionBadge} directive=${directive} />
      ${directive.target_kind !== "agent" && html`<span>of <${Target} directive=${directive} /></span>`}
      <span>by <${Author} directive=${directive} />, <${Ago} time=${directive.time} /></span>
      ${answer && html`<${Obedience} status=${answer.status} />`}
      ${answer && html`<span class="faint"><${ObedienceInWords} answer=${answer} /></span>`}
      ${directive.target_kind !== "agent" && html`<a href=${link("/directives", { id: directive.id })}>All its agents</a>`}
    </div>
    ${directive.reason}
  </div>`;
}
