// One step: its version, what was said and done, and beside that what changed in the rest of the state.

import { AgentLink } from "../../components/basics.js";
import { classes, counted, moment } from "../../lib/format.js";
import { html, useState } from "../../lib/preact.js";
import { agentLink, amend, changed } from "../../lib/route.js";
import { useApi } from "../../lib/use-api.js";
import { StateChanges } from "./changes.js";
import { Item } from "./items.js";

const IN_FULL = { text_max: 1_000_000, image_bytes_max: 12 * 2 ** 20 };

export function Step({ step: brief, agentId, isChosen }) {
  const [wantsAll, setWantsAll] = useState(false);
  const full = useInFull(agentId, brief, wantsAll);
  const step = full.step ?? brief;
  const version = step.last_version;
  const stateLink = (path) => agentLink(agentId, version, { tab: "state", path });

  // A link that leads away chooses its step too, so that Back returns to it.
  function choose({ target }) {
    if (!target.closest(".chooses, button") && getSelection().isCollapsed) amend({ version });
  }

  const source = (each) => html`
    <p class="faint">From <${AgentLink} id=${each.agent_id} version=${each.version} /> v${each.version}</p>
  `;
  const cutNote = full.step
    ? html`<p class="faint">This is still cut. <a href=${stateLink()}>The state</a> has all that was kept.</p>`
    : html`
        <button type="button" class="unfold" onClick=${() => (wantsAll ? full.reload() : setWantsAll(true))}>
          Some of this step is cut. Load it in full
        </button>
      `;
  return html`
    <li class=${classes("step", isChosen && "chosen")} data-version=${step.version} onClick=${choose}>
      <div class="step-place">
        <a class="chooses" href=${changed({ version })} aria-current=${isChosen ? "step" : null} title=${step.intent}>v${version}</a>
        ${step.time && html`<time class="faint" title=${moment(step.time)}>${step.time.slice(11, 19)}</time>`}
        <a class="to-state" href=${stateLink()} aria-label=${`The state at version ${version}`}>State</a>
      </div>
      <div class="step-items">
        ${step.sources?.map(source)}
        ${step.items_left_out && html`<p class="faint">${counted(step.items_left_out, "earlier item")} left out.</p>`}
        ${step.items.map((item) => html`<${Item} item=${item} agentId=${agentId} />`)}
        ${!step.items.length && html`<p class="faint">${step.intent || "The state changed."}</p>`}
        ${isCut(step) && html`<div>${cutNote}</div>`}
        ${full.error && html`<p class="bad" role="alert">${full.error.message}</p>`}
      </div>
      <div class="step-changes">
        <${StateChanges} changes=${step.changes} leftOut=${step.changes_left_out} linkTo=${({ path }) => stateLink(path)} />
      </div>
    </li>
  `;
}

const lacksImage = ({ kind, bytes, data }) => kind === "image" && bytes && !data;

const isCut = ({ items, changes }) =>
  [...items, ...changes].some((each) => each.cut || each.attachments?.some(lacksImage));

// The version that last added to a step brings that step with it. One version's answer may be large.
function useInFull(agent, step, isWanted) {
  const last = Math.max(step.last_version, ...step.items.map((item) => item.last_version ?? 0));
  const found = useApi(isWanted && "v1/conversation", { agent, first: last, last, ...IN_FULL });
  const full = found.data?.steps.find((each) => each.version === step.version);
  // That a call was never answered is known only from the end of its run.
  const items = full?.items.map((item, at) =>
    item.status === "pending" && step.items[at]?.status === "unanswered"
      ? { ...item, status: "unanswered" }
      : item,
  );
  return { ...found, step: full && { ...full, items } };
}
