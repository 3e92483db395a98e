// The confirmation of a pause, a stop or a release. Open it with useConfirmations().

import { request } from "../lib/api.js";
import { counted, cutMiddle } from "../lib/format.js";
import { html, useState } from "../lib/preact.js";
import { changed } from "../lib/route.js";
import { useApi } from "../lib/use-api.js";
import { Confirm, Field, firstFew, useBatch } from "./confirm.js";

const NOTES_MAX = 5;
const VERBS = { pause: "Pause", stop: "Stop", release: "Release" };
const KINDS = { agent: "An agent", family: "An agent's family", type: "A type", tag: "A tag" };
const EFFECTS = {
  pause: "An agent waits at its next guard, until somebody releases it. A call that is under way goes on.",
  stop: "An agent's run ends at its next guard, and so does each later run, until somebody releases it.",
  release: "An agent goes on from where it is, and a stopped one may run again.",
};

// A target is {target_kind, target}, as in a directive.
export const agentTarget = (id) => ({ target_kind: "agent", target: id });

export const kindName = (kind) => (kind === "family" ? "the family of" : kind);

export const targetName = ({ target_kind: kind, target }) => `${kindName(kind)} ${cutMiddle(target, 100)}`;

const targetFields = ({ target_kind: kind, target }) =>
  kind === "family" ? { agent: target, family: true } : { [kind]: target };

// `given` are the server's answers, and `skipped` says why other targets had nothing to release.
function receiptFor(given, skipped = []) {
  // A later release of the same batch may have lifted what an earlier one left.
  const lifted = (hold, at) => given.slice(at + 1).some((later) => targetName(later) === targetName(hold));
  const notes = given.flatMap((each, at) => [
    ...each.notes,
    ...each.still_held_by
      .filter((hold) => !lifted(hold, at))
      .map((hold) => `The ${hold.action} of ${targetName(hold)} still stands.`),
  ]);
  const distinct = [...new Set([...notes, ...skipped])];
  const more =
    distinct.length > NOTES_MAX ? [`And ${counted(distinct.length - NOTES_MAX, "more note")}.`] : [];
  return [orderedInWords(given), ...distinct.slice(0, NOTES_MAX), ...more];
}

function orderedInWords([first, ...others]) {
  if (!first) return "Nothing was ordered.";
  const whom = others.length ? counted(others.length + 1, "target") : targetName(first);
  return `Ordered the ${first.rollback_to === null ? first.action : "rollback"} of ${whom}.`;
}

function Effects({ children }) {
  return html`<p>${children} <strong>Effects in the world, such as payments and messages, are not undone.</strong></p>`;
}

// One action for each of `targets`. `remark` is what else its author should know.
export function Order({ action, targets, remark, onDone, onClose }) {
  const inTurn = useBatch();
  const [first] = targets;
  const mayWiden = action !== "release" && first.target_kind === "agent";

  async function send({ family, ...said }) {
    const bodies = targets.map((each) => ({
      action,
      ...targetFields(each),
      ...(family && { family: true }),
    }));
    const answers = await inTurn(bodies, async (body) => {
      try {
        return { given: await request("v1/directives", { body: { ...body, ...said } }) };
      } catch (error) {
        // One target that somebody has released meanwhile must not hold up the rest.
        if (error.status === 409 && targets.length > 1) return { skipped: error.message };
        throw error;
      }
    });
    onDone(receiptFor(...["given", "skipped"].map((name) => answers.flatMap((each) => each[name] ?? []))));
  }

  const title = `${VERBS[action]} ${targets.length > 1 ? counted(targets.length, "target") : targetName(first)}?`;
  return html`<${Confirm} title=${title} verb=${VERBS[action]} reason=${action === "release" ? "optional" : "required"}
    onConfirm=${send} onClose=${onClose}>
    ${targets.length > 1 && html`<p class="faint">${firstFew(targets.map(targetName))}</p>`}
    <${Effects}>${remark ?? EFFECTS[action]}<//>
    ${mayWiden && html`<label><input type="checkbox" name="family" /> Its whole family, with all that were spawned</label>`}
  <//>`;
}

// `holds` are those that bind the agent now.
export function Rollback({ agent, version, holds, onDone, onClose }) {
  const alertId = holds.find((hold) => hold.alert && hold.target_kind === "agent")?.alert;
  const alert = useApi(alertId && "v1/alerts", { id: alertId }).data?.alerts[0];
  // If the answer is lost and the button is pressed again, the agent must not go back twice.
  const [key] = useState(() => String(Math.random()));

  async function send(said) {
    const body = { action: "release", agent, rollback_to: version, idempotency_key: key, ...said };
    onDone(receiptFor([await request("v1/directives", { body })]));
  }

  // A notification opens the version that broke the rule, which is seldom the one to go back to.
  const tooLate = alert?.version > 0 && version >= alert.version;
  const title = `Roll ${cutMiddle(agent, 100)} back to version ${version}${holds.length ? ", and release it" : ""}?`;
  return html`<${Confirm} title=${title} verb="Roll back" onConfirm=${send} onClose=${onClose}>
    <${Effects}>
      At its next guard, the agent takes the state of version ${version} and goes on. Its history is kept.
      ${!holds.length && " Nothing holds it, so it goes back from wherever it has got to by then."}
    <//>
    ${
      tooLate &&
      html`<p class="warn">
        ${alert.rule} began at version ${alert.version}, so this does not go back to before that.${" "}
        <a href=${changed({ version: alert.version - 1 })} onClick=${onClose}>Look at version ${alert.version - 1}</a>
      </p>`
    }
  <//>`;
}

// An order whose action and target are yet to be chosen.
export function NewOrder({ onDone, onClose }) {
  const [action, setAction] = useState("pause");
  const [kind, setKind] = useState("agent");

  async function send({ target, ...said }) {
    const body = { action, ...targetFields({ target_kind: kind, target: target.trim() }), ...said };
    onDone(receiptFor([await request("v1/directives", { body })]));
  }

  const select = (label, options, value, set) => html`<${Field} label=${label}>
    <select value=${value} onChange=${({ target }) => set(target.value)}>
      ${Object.entries(options).map(([each, text]) => html`<option value=${each}>${text}</option>`)}
    </select>
  <//>`;
  const nameLabel = { type: "The type's name", tag: "The tag, as name=value" }[kind] ?? "The agent's id";
  return html`<${Confirm} title="Give an order" verb=${VERBS[action]} reason=${action === "release" ? "optional" : "required"}
    onConfirm=${send} onClose=${onClose}>
    <div class="fields">${select("Order", VERBS, action, setAction)}${select("Target", KINDS, kind, setKind)}</div>
    <${Field} label=${nameLabel}><input name="target" required autofocus autocomplete="off" /><//>
    <${Effects}>${EFFECTS[action]} ${action !== "release" && "The order also binds agents that start later."}<//>
  <//>`;
}
