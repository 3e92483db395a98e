// The confirmations that acknowledge and silence alerts. Open them with useConfirmations().

import { request } from "../lib/api.js";
import { counted, moment } from "../lib/format.js";
import { html } from "../lib/preact.js";
import { Confirm, Field, firstFew, useBatch } from "./confirm.js";

const MATCHERS = { rule: "Rule", agent: "Agent", type: "Type", tags: "Tags" };

// For the alerts with these `ids`, or for about `count` alerts that are `matching` some filters.
export function Acknowledge({ ids, matching, count = ids.length, withdraw = false, onDone, onClose }) {
  async function send(said) {
    const [path, which] = ids ? ["acknowledge", { alerts: ids }] : ["acknowledge-matching", matching];
    const { alerts } = await request(`v1/alerts/${path}`, { body: { ...which, ...said, withdraw } });
    onDone([`${withdraw ? "Withdrawn for" : "Acknowledged"} ${counted(alerts, "alert")}.`]);
  }
  const verb = withdraw ? "Withdraw" : "Acknowledge";
  const title = `${withdraw ? "Withdraw the acknowledgement of" : verb} ${counted(count, "alert")}?`;
  return html`<${Confirm} title=${title} verb=${verb} onConfirm=${send} onClose=${onClose}>
    <p>
      ${withdraw ? "This tells others that nobody has it in hand." : "This tells others that you have it in hand."}
      ${" "}Notifications go on, and no agent is released.
      ${matching && " It covers all pages, but no alert that arrives from now on, or that somebody else has taken."}
    </p>
  <//>`;
}

// The narrowest silence that covers an alert.
export function scopeOf({ rule, agent_id: agent, agent_type: type, tags }) {
  return agent ? { rule, agent } : { rule, type, tags };
}

export const tagsText = (tags = {}) =>
  Object.entries(tags)
    .map((pair) => pair.join("="))
    .join(", ");

function parseTags(text) {
  const pairs = text.split(/,\s*(?=[^,=]+=)/).filter((pair) => pair.trim());
  if (pairs.some((pair) => !/^[^=]+=/.test(pair.trim()))) throw new Error("A tag is written NAME=VALUE.");
  return Object.fromEntries(pairs.map((pair) => pair.trim().split(/=(.*)/s, 2)));
}

const textOf = (scope, name) => (name === "tags" ? tagsText(scope.tags) : (scope[name] ?? ""));

// One silence for each of `scopes`, which are {rule, agent, type, tags}. What they share can be edited.
export function Silence({ scopes, warning, onDone, onClose }) {
  const inTurn = useBatch();
  const values = (name) => [...new Set(scopes.map((scope) => textOf(scope, name)))];

  async function send({ reason, author, duration, ...typed }) {
    const edits = Object.entries(typed)
      .filter(([name, text]) => text !== textOf(scopes[0], name))
      .map(([name, text]) => [name, name === "tags" ? parseTags(text) : text.trim()]);
    const edited = scopes.map((scope) => ({ ...scope, ...Object.fromEntries(edits) }));
    const made = await inTurn(edited, (scope) =>
      request("v1/silences", { body: { ...scope, reason, author, duration: duration.trim() } }),
    );
    const count = new Set(made).size;
    onDone([`Added ${counted(count, "silence")}, until ${moment(made[0].ends.slice(0, 16))}.`]);
  }

  const matcher = ([name, label]) =>
    values(name).length === 1
      ? html`<${Field} label=${label}>
          <input name=${name} autocomplete="off" defaultValue=${values(name)[0]}
            placeholder=${name === "tags" ? "Any, or name=value" : "Any"} />
        <//>`
      : html`<div class="field"><span class="faint">${label}</span>${firstFew(values(name).map((text) => text || "any"))}</div>`;
  return html`<${Confirm} title="Silence notifications?" verb="Silence" onConfirm=${send} onClose=${onClose}>
    <p>
      Receivers will not hear of the alerts that fit all of this, including new ones. The alerts are still
      listed here, and their rules still act. An empty field fits any.
    </p>
    ${warning && html`<p class="warn">${warning}</p>`}
    <div class="fields matchers">${Object.entries(MATCHERS).map(matcher)}</div>
    <${Field} label="For how long">
      <input name="duration" required autocomplete="off" list="durations" defaultValue="2h" />
    <//>
    <datalist id="durations">${["30m", "2h", "8h", "1d", "7d"].map((it) => html`<option value=${it} />`)}</datalist>
  <//>`;
}

export function EndSilence({ silence, onDone, onClose }) {
  async function send({ author }) {
    await request("v1/silences/end", { body: { id: silence.id, author } });
    onDone(["The silence has ended."]);
  }
  return html`<${Confirm} title="End this silence?" verb="End it" reason="none" onConfirm=${send} onClose=${onClose}>
    <p>Receivers will hear at once of the alerts that it has held back, if those still fire.</p>
    <p class="faint">${silence.author}: ${silence.reason}</p>
  <//>`;
}
