import { EndSilence, Silence, tagsText } from "../../components/alert-dialogs.js";
import { AgentLink, Badge, Card } from "../../components/basics.js";
import { Operate } from "../../components/confirm.js";
import { Loaded } from "../../components/loaded.js";
import { Table } from "../../components/table.js";
import { age, moment } from "../../lib/format.js";
import { html } from "../../lib/preact.js";
import { changed } from "../../lib/route.js";
import { useApi } from "../../lib/use-api.js";

export function Silences({ params, silences, ask, round }) {
  const all = useApi(params.ended && "v1/silences", { ended: true }, { every: 10, watch: round });
  const end = (silence) =>
    !isOver(silence) && html`<${Operate} onClick=${() => ask(EndSilence, { silence })}>End<//>`;
  const columns = [
    ["Covers", (silence) => html`<${Covers} silence=${silence} />`, "wide"],
    ["When", (silence) => html`<${When} silence=${silence} />`],
    ["By", (silence) => silence.author],
    ["Reason", (silence) => silence.reason, "wide"],
    ["", end, "buttons"],
  ];
  const tools = html`
    <a href=${changed({ ended: params.ended ? null : "yes" })}>${params.ended ? "Hide" : "Show"} past ones</a>
    <${Operate} onClick=${() => ask(Silence, { scopes: [{}] })}>Add a silence<//>
  `;
  const list = (data) => html`<${Table} tall columns=${columns} rows=${data.silences}
    rowKey=${(silence) => silence.id} empty="No silence is in force." />`;
  return html`<${Card} title="Silences" tools=${tools}>
    <${Loaded} from=${params.ended ? all : silences}>${list}<//>
  <//>`;
}

const isOver = (silence) => !silence.active && (!!silence.ended_by || Date.parse(silence.ends) <= Date.now());

function Covers({ silence: { rule, agent_id: agent, agent_type: type, tags } }) {
  return html`
    <strong>${rule || "Any rule"}</strong>
    ${agent && html` on <${AgentLink} id=${agent} />`}
    ${type && ` on the type ${type}`}
    ${tagsText(tags) && ` with ${tagsText(tags)}`}
  `;
}

function When({ silence }) {
  const left = (time) => age((Date.parse(time) - Date.now()) / 1000);
  const title = `${moment(silence.starts)} to ${moment(silence.ends)}`;
  if (silence.active) return html`<${Badge} tone="accent" title=${title}>ends in ${left(silence.ends)}<//>`;
  if (!isOver(silence)) return html`<${Badge} title=${title}>begins in ${left(silence.starts)}<//>`;
  return html`<${Badge} title=${title}>${silence.ended_by ? `ended by ${silence.ended_by}` : "over"}<//>`;
}
