// Choosing what to compare. All of it is in the address.

import { TextInput } from "../../components/text-input.js";
import { html, useState } from "../../lib/preact.js";
import { amend, changed, go } from "../../lib/route.js";
import { useApi } from "../../lib/use-api.js";

const SUGGESTIONS = 12;

// Another choice makes other rows, so their page is forgotten.
const choose = (params) => amend({ ...params, offset: null });

export function Choice({ params, found }) {
  const { a, b, run_a, run_b } = params;
  const swapped = changed({ a: b, b: a, run_a: run_b, run_b: run_a, offset: null });
  const option = (name, label) => html`
    <label>
      <input type="checkbox" checked=${params[name] === "true"} onChange=${({ target }) => choose({ [name]: target.checked || null })} />
      ${" "}${label}
    </label>
  `;
  return html`
    <div class="sides">
      <${Side} name="a" params=${params} runs=${found?.a.runs} />
      <${Side} name="b" params=${params} runs=${found?.b.runs} />
    </div>
    <div class="row compare-options">
      ${option("tools_only", "Leave out what models and users said")}
      ${option("exact", "Count ids and times inside values")}
      <span class="grow" />
      <button type="button" onClick=${() => go(swapped)}>Swap A and B</button>
    </div>
  `;
}

function Side({ name, params, runs }) {
  const [typed, setTyped] = useState();
  const wanted = { search: typed?.trim(), limit: SUGGESTIONS };
  const fitting = useApi(typed !== undefined && "v1/agents", wanted, { settleMs: 200 }).data?.agents ?? [];
  const letter = name.toUpperCase();
  return html`
    <div class="side-choice">
      <strong class="side-mark side-${name}">${letter}</strong>
      <${TextInput} aria-label="Agent ${letter}" placeholder="An agent's id" list="agents-${name}" value=${params[name]}
        onType=${setTyped} onCommit=${(id) => choose({ [name]: id.trim() || null })} />
      <datalist id="agents-${name}">${fitting.map((agent) => html`<option value=${agent.agent_id} />`)}</datalist>
      <${TextInput} aria-label="Run of ${letter}" placeholder=${runs > 1 ? `All, or run 1 to ${runs}` : "All, or 10..40"}
        title="A run's id, its number (-1 is the latest), or versions as in 10..40" value=${params[`run_${name}`]}
        onCommit=${(run) => choose({ [`run_${name}`]: run.trim() || null })} />
    </div>
  `;
}
