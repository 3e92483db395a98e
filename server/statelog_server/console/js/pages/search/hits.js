// A page of hits, with a card for each agent.

import { AgentLink, Ago, Badge } from "../../components/basics.js";
import { classes, cutMiddle, isUnknownTime } from "../../lib/format.js";
import { html } from "../../lib/preact.js";
import { agentLink } from "../../lib/route.js";

const TONES = { state: "good", removed: "warn", input: "accent", output: "accent", error: "bad" };

export function Hits({ hits }) {
  const agents = [...new Set(hits.map((hit) => hit.agent_id))];
  return agents.map((id) => {
    const own = hits.filter((hit) => hit.agent_id === id);
    return html`
      <section key=${id} class="card search-agent" aria-label=${id}>
        <div class="row">
          <h2><${AgentLink} id=${id} length=${90} /></h2>
          <span class="faint">${cutMiddle(own[0].agent_type, 40)}</span>
        </div>
        <ul>${own.map((hit, at) => html`<li><${Hit} hit=${hit} next=${own[at + 1]} /></li>`)}</ul>
      </section>
    `;
  });
}

// A call's result is often written to the state too. Such hits share one snippet, below the last of them.
function Hit({ hit, next }) {
  const shares = next?.version === hit.version && next.part !== hit.part && next.snippet === hit.snippet;
  const call = hit.call_name || hit.call_kind;
  return html`
    <a class=${classes("search-hit", shares && "shares")} href=${linkOf(hit)}>
      <span class="search-place">
        <b>Version ${hit.version}</b>
        <${Badge} tone=${TONES[hit.part]}>${hit.part}<//>
        ${hit.on_branch && html`<${Badge} tone="bad">on a branch<//>`}
        ${call && html`<span>${cutMiddle(call, 40)}</span>`}
        ${hit.path && html`<code title=${hit.path}>${cutMiddle(hit.path, 70)}</code>`}
        ${!isUnknownTime(hit.time) && html`<span class="faint search-time"><${Ago} time=${hit.time} /></span>`}
      </span>
      ${!shares && html`<${Snippet} text=${hit.snippet} matched=${hit.matched} />`}
    </a>
  `;
}

// A call's path is into its input or output, so it names no field of the state.
function linkOf({ agent_id: id, version, part, path, on_branch, writer }) {
  const isField = part === "state" || part === "removed";
  return agentLink(id, version, { path: isField ? path : null, writer: on_branch ? writer : null });
}

function Snippet({ text, matched }) {
  const [first, ...rest] = text.split(matched);
  return html`<code class="search-snippet">${first}${rest.map((after) => html`<mark>${matched}</mark>${after}`)}</code>`;
}
