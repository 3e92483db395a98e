// The alert that the address names. Where it is about another agent's record too, that is one click away.

import { AlertNotice } from "../../components/alert.js";
import { AgentLink } from "../../components/basics.js";
import { html } from "../../lib/preact.js";
import { useApi } from "../../lib/use-api.js";

export function LinkedAlert({ id, agentId }) {
  const found = useApi("v1/alerts", { id }, { every: 5 });
  const alert = found.data?.alerts[0];
  const sides = alert ? sidesOf(alert) : [];
  if (!sides.length) return html`<${AlertNotice} from=${found} />`;
  // The notice would link to these agents' latest versions.
  const related = alert.related.filter((name) => !sides.some((side) => side.agent_id === name));
  const link = ({ agent_id: other, version }) => html`
    <span>The other side is <${AgentLink} id=${other} version=${version} alert=${id} /> at version ${version}.</span>
  `;
  return html`
    <${AlertNotice} from=${{ ...found, data: { alerts: [{ ...alert, related }] } }} />
    <div class="row">${sides.filter((side) => side.agent_id !== agentId).map(link)}</div>
  `;
}

// The records among an alert's values, such as the two writes of a conflict.
function sidesOf(alert) {
  const agents = [alert.agent_id, ...alert.related];
  return Object.values(JSON.parse(alert.values))
    .flat()
    .filter((value) => agents.includes(value?.agent_id) && Number.isInteger(value.version));
}
