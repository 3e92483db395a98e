// A branch holds the records of a second writer. The address names one by its `writer`.

import { Notice } from "../../components/basics.js";
import { html } from "../../lib/preact.js";
import { agentLink, changed, link } from "../../lib/route.js";

// The other records off the main line are copies with a wrong hash, and have no state.
const hasStates = (branch) => branch.reason === "diverged";

export const branchOf = (agent, { writer }) =>
  agent.branches.find((branch) => hasStates(branch) && branch.writer === writer);

export function branchLink({ agent_id: id }, branch) {
  if (hasStates(branch)) return agentLink(id, branch.first_version, { writer: branch.writer });
  const literal = id.replace(/['\\]/g, "\\$&");
  const q = `SELECT version, time, writer, reason, intent, ops\nFROM branches\nWHERE agent_id = '${literal}'\nORDER BY version`;
  return link("/sql", { q });
}

// Says which line is on screen, and leads to the other side at the same version.
export function BranchNotice({ agent, version, writer }) {
  if (writer !== undefined) {
    const onMain = Math.min(version, agent.version);
    return html`
      <${Notice}>
        This is the branch of writer <code>${writer}</code>, not the main line.${" "}
        <a href=${changed({ writer: null, version: onMain })}>Show the main line at version ${onMain}</a>
      <//>
    `;
  }
  return agent.branches
    .filter(
      (branch) => hasStates(branch) && branch.first_version <= version && version <= branch.last_version,
    )
    .map(
      (branch) => html`
        <${Notice}>
          Writer <code>${branch.writer}</code> wrote another version ${version}.${" "}
          <a href=${changed({ writer: branch.writer, version })}>Show that branch</a>
        <//>
      `,
    );
}
