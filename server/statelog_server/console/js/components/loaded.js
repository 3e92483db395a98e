import { classes } from "../lib/format.js";
import { html } from "../lib/preact.js";
import { Problem } from "./basics.js";

// Shows what useApi() returned. The child is a function of the data. Old data is dimmed, and says how old.
export function Loaded({ from: { data, error, stale, loadedAt }, children }) {
  if (data === undefined) {
    return error ? html`<${Problem} error=${error} />` : html`<p class="faint loading">Loading…</p>`;
  }
  return html`
    ${error && html`<${Outdated} error=${error} loadedAt=${loadedAt} />`}
    <div class=${classes((stale || error) && "stale")}>${children(data)}</div>
  `;
}

export function Outdated({ error, loadedAt }) {
  const time = new Date(loadedAt).toISOString().slice(11, 19);
  return html`<p class="outdated warn" role="status">As of ${time} UTC. ${error.message}</p>`;
}
