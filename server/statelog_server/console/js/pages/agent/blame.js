// What changed one field, and for a number its plot.

import { Ago, Card } from "../../components/basics.js";
import { Loaded } from "../../components/loaded.js";
import { ValueChange } from "../../components/value.js";
import { causeName, cut, cutMiddle, number } from "../../lib/format.js";
import { plainPath } from "../../lib/json.js";
import { html } from "../../lib/preact.js";
import { changed, link } from "../../lib/route.js";
import { useApi } from "../../lib/use-api.js";
import { fieldAt } from "./places.js";

const CHANGES_PER_PAGE = 50;
// Both routes may read a whole history.
export const SCAN_OPTIONS = { settleMs: 200, timeoutSeconds: 120 };

// `line` names the agent, and perhaps a branch. A view that is `following` is at the latest version.
export function Blame({ agent, line, path, version, following, children }) {
  const found = useApi(
    "v1/blame",
    { ...line, path, version: following ? null : version, limit: CHANGES_PER_PAGE },
    { ...SCAN_OPTIONS, exact: true, follow: following ? version : undefined },
  );
  const why = (change) =>
    line.writer === undefined &&
    html`<a href=${link("/graph", { agent: line.agent, version: change.version })}>Why</a>`;
  const entry = (change) => html`
    <div key=${change.version} class="entry">
      <a href=${changed(fieldAt(change))}>v${change.version}</a> ${cut(change.intent || change.kind)}${" "}
      <span class="faint">
        ${change.cause && `← ${cut(causeName(change.cause))} `}
        ${!change.time_unknown && html`<${Ago} time=${change.time} />`}
      </span> ${why(change)}
      <${ValueChange} before=${change.old} after=${change.new} />
    </div>
  `;
  const content = ({ changes, next }) => html`
    <div class="scroll">
      ${changes.map(entry)}
      ${next ? html`<a class="entry" href=${changed(fieldAt(next))}>Earlier changes</a>` : html`<${End} agent=${agent} changes=${changes} />`}
    </div>
  `;
  return html`
    <${Card} title="Blame" tools=${html`<a href=${changed({ path: null, side: null, plot: null })}>Close</a>`}>
      <p class="heading-path">
        <code>${cutMiddle(plainPath(path), 200) || "The whole state"}</code> <span class="faint">up to version ${number(version)}</span>
      </p>
      ${children}
      <${Loaded} from=${found}>${content}<//>
    <//>
  `;
}

function End({ agent: { first_version: first }, changes }) {
  if (first > 0) {
    return html`
      <p class="warn entry">
        ${!changes.length && "No stored version changed it. "}
        Earlier history, before version ${number(first)}, has expired or has not arrived.
      </p>
    `;
  }
  return changes.length ? null : html`<p class="faint">No version up to this one had a value here.</p>`;
}
