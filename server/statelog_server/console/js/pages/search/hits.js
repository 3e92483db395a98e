// A page of hits, with a card for each agent.

import { AgentLink, Ago, Badge } from "../../components/basics.js";
import { cutMiddle } from "../../lib/format.js";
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
        <ul>${own.map((hit) => html`<li><${Hit} hit=${hit} /></li>`)}</ul>
      </section>
    `;
  });
}

function Hit({ hit }) {
  const call = hit.call_name || hit.call_kind;
  return html`
    <a class="search-hit" href=${linkOf(hit)}>
      <span class="search-place">
        <b>Version ${hit.version}</b>
        <${Badge} tone=${TONES[hit.part]}>${hit.part}<//>
        ${hit.on_branch && html`<${Badge} tone="bad">on a branch<//>`}
        ${call && html`<span>${cutMiddle(call, 40)}</span>`}
        ${hit.path && html`<code title=${hit.path}>${cutMiddle(hit.path, 70)}</code>`}
        <span class="faint search-time"><${Ago} time=${hit.time} /></span>
      </span>
      <${Snippet} text=${hit.snippet} matched=${hit.matched} />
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
