// The standing directives with their status, and the buttons that give and lift them.

import { request } from "../lib/api.js";
import { cut, number } from "../lib/format.js";
import { html, useState } from "../lib/preact.js";
import { link } from "../lib/route.js";
import { useApi } from "../lib/use-api.js";
import { AgentLink, Ago, Badge, Card, Problem } from "./basics.js";

const TONES = { obeyed: "good", heard: "warn", refused: "bad", not_listening: "bad" };
const words = (status) => status.replace("_", " ");
const named = ({ agent, family, type, tag }) =>
  cut(agent ? `${family ? "the family of" : "agent"} ${agent}` : type ? `type ${type}` : `tag ${tag}`, 100);
const targetOf = ({ target_kind: kind, target }) =>
  kind === "family" ? { agent: target, family: true } : { [kind]: target };

// With `target`, those that bind one agent, and `version` is the one on screen. Otherwise one by its id, or all.
export function Directives({ target, version, id }) {
  const [round, setRound] = useState(0);
  const [order, setOrder] = useState();
  const [answer, setAnswer] = useState();
  const { data, error } = useApi("v1/directives", { ...target, id, round }, { every: 2 });
  const last = useApi(answer?.id && "v1/directives", { id: answer?.id }, { every: 2 }).data?.directives[0];
  const refusal = answer?.id && last?.agents.find((agent) => agent.status === "refused");
  const found = data?.directives ?? [];
  const obstacle = found
    .flatMap((each) => each.agents)
    .find((agent) => agent.cannot_roll_back)?.cannot_roll_back;
  const button = (label, wanted, why) =>
    html`<button disabled=${!!why} title=${why} onClick=${() => {
      setOrder(wanted);
      setAnswer();
    }}>${label}</button>`;

  async function confirm(event) {
    event.preventDefault();
    const body = { ...order, reason: event.target.reason.value };
    setOrder();
    try {
      setAnswer(await request("v1/directives", { body }));
    } catch (failure) {
      setAnswer({ failure });
    }
    setRound(round + 1);
  }

  const tools =
    target &&
    html`
    ${button("Pause", { action: "pause", ...target })}${button("Stop", { action: "stop", ...target })}
    ${
      found.length > 0 &&
      html`${button("Release", { action: "release", ...target })}
      ${button(`Roll back to version ${version} and release`, { action: "release", ...target, rollback_to: version }, obstacle)}`
    }`;
  return html`<${Card} title=${target ? "Directives" : id ? "This directive" : "Standing directives"} tools=${tools}>
    ${error && html`<${Problem} error=${error} />`}
    ${data && !found.length && html`<span class="faint">${target ? "Nothing holds this agent." : "Nothing is paused or stopped."}</span>`}
    ${found.map(
      (each) => html`<div class="entry">
      <div class="row">
        <${Badge} tone=${each.standing ? { pause: "warn", stop: "bad" }[each.action] : "faint"}>${each.action}${each.rollback_to !== null && `, back to version ${each.rollback_to}`}<//>
        <span>${named(targetOf(each))}, by ${each.author}, <${Ago} time=${each.time} /></span>
        ${Object.entries(each.counts).map(([status, count]) => html`<${Badge} tone=${TONES[status]}>${!target && `${number(count)} `}${words(status)}<//>`)}
        ${each.ended_by && html`<${Badge} tone="good">released<//>`}
        <span class="grow" />
        ${!target && each.standing && each.action !== "release" && button("Release", { action: "release", ...targetOf(each) })}
        ${target && each.target_kind !== "agent" && html`<a href=${link("/directives", { id: each.id })}>All its agents</a>`}
      </div>
      <div>${each.reason}</div>
      ${!target && html`<div class="row">${each.agents.map((agent) => html`<span><${AgentLink} id=${agent.agent} /> <span class="faint">${words(agent.status)}</span></span>`)}</div>`}
    </div>`,
    )}
    ${data?.total > found.length && html`<p class="faint">And ${number(data.total - found.length)} more.</p>`}
    ${target && obstacle && html`<p class="faint">It cannot roll back: ${obstacle}</p>`}
    ${
      order &&
      html`<form class="entry" onSubmit=${confirm}>
      <p><strong>${order.action[0].toUpperCase() + order.action.slice(1)} ${named(order)}${"rollback_to" in order && `, and roll it back to version ${order.rollback_to}`}?</strong>
        ${" "}${"rollback_to" in order ? "Only its state goes back." : order.action !== "release" && "It takes effect at the next guard."}
        ${" "}Effects in the world, such as payments and messages, are not undone.</p>
      <div class="row">
        <input name="reason" aria-label="Reason" placeholder="Reason" size="50" maxlength="2000" required=${order.action !== "release"} />
        <button class="primary">Confirm</button><button type="button" onClick=${() => setOrder()}>Cancel</button>
      </div>
    </form>`
    }
    ${answer?.failure && html`<${Problem} error=${answer.failure} />`}
    ${refusal && html`<${Problem} error=${{ message: `The agent has refused the rollback, and stays held: ${refusal.detail}` }} />`}
    ${answer?.notes?.map((note) => html`<p class="warn">${note}</p>`)}
    ${answer?.still_held_by?.map((each) => html`<p class="warn">Still held by the ${each.action} of ${named(targetOf(each))}.</p>`)}
  <//>`;
}
