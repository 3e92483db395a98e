// The badge that says whether an agent's records, and the tables that follow from them, are intact.

import { Badge } from "../../components/basics.js";
import { counted, number } from "../../lib/format.js";
import { html, useState } from "../../lib/preact.js";
import { useApi } from "../../lib/use-api.js";

// A longer history is verified only on request.
const VERSIONS_UNASKED_MAX = 5000;
const AGAIN_SECONDS = 60;

export function Verification({ agent }) {
  const isShort = agent.version - agent.first_version <= VERSIONS_UNASKED_MAX;
  // Each click verifies anew, and is remembered with the version on screen then.
  const [asked, setAsked] = useState();
  const ask = () => setAsked({ round: (asked?.round ?? 0) + 1, version: agent.version });
  if (!isShort && !asked) return html`<button type="button" onClick=${ask}>Verify the chain</button>`;
  return html`
    <button type="button" class="plain" title="Verify again" onClick=${ask}>
      <${Verdict} key=${asked?.round} agent=${agent} until=${isShort ? undefined : asked.version} />
    </button>
  `;
}

// It keeps up with the agent, unless it is a single check at the version `until`.
function Verdict({ agent, until }) {
  const keepingUp = until === undefined && { every: AGAIN_SECONDS, follow: JSON.stringify(agent) };
  const options = { timeoutSeconds: 300, ...keepingUp };
  const chain = useApi("v1/verify", { agent: agent.agent_id }, options);
  const tables = useApi("v1/verify/derived", { agent: agent.agent_id }, options);
  const [problem, ...others] = [chain, tables].flatMap(({ data }) => data?.problems ?? []);
  const error = chain.error ?? tables.error;
  if (problem) {
    const more = others.length > 0 && ` And ${counted(others.length, "more problem")}.`;
    return html`<${Badge} tone="bad">Not intact: ${problem.message}${more}<//>`;
  }
  if (error) return html`<${Badge} tone="warn">Not verified: ${error.message}<//>`;
  if (!chain.data || !tables.data) return html`<${Badge}>Verifying…<//>`;
  const { records, unsealed_records: unsealed } = chain.data.counts;
  return html`
    <${Badge} tone="good">
      ✓ ${counted(records, "record")} intact, ${number(records - unsealed)} sealed
      ${until < agent.version && `, as of version ${number(until)}`}
    <//>
  `;
}
