// The address holds `q`, the query that was run, and `draft`, an edit of it that has not been.

import { AgentLink, Card, Notice } from "../../components/basics.js";
import { Loaded } from "../../components/loaded.js";
import { Table } from "../../components/table.js";
import { TextInput } from "../../components/text-input.js";
import { LongText } from "../../components/value.js";
import { counted, number } from "../../lib/format.js";
import { spelled } from "../../lib/json.js";
import { html, useState } from "../../lib/preact.js";
import { amend, current, go, link } from "../../lib/route.js";
import { useApi } from "../../lib/use-api.js";
import { downloadCsv } from "./csv.js";

const FIRST_QUERY = `SELECT time, agent_id, version, intent, path, old, new
FROM changes
WHERE time > now() - INTERVAL 1 HOUR
ORDER BY time DESC
LIMIT 100`;
const ROWS_SHOWN = 1000;
const CELL_LENGTH = 120;
const NARROW_LENGTH_MAX = 40;
// The server ends a query sooner than this, and says why.
const QUERY_SECONDS_MAX = 330;

const textOf = ({ draft, q }) => draft ?? q ?? FIRST_QUERY;

export function SqlPage({ params }) {
  const { q, draft } = params;
  const options = { body: { sql: q }, exact: true, retry: false, timeoutSeconds: QUERY_SECONDS_MAX };
  // A parameter rather than reload(), so that the last result is dimmed while a query runs again.
  const [round, setRound] = useState(0);
  const result = useApi(q && "v1/sql", { round }, options);
  // The parameters of an unrun query that a recipe has taken the place of.
  const [displaced, setDisplaced] = useState();

  function run() {
    const text = textOf(current().params);
    amend({ draft: null });
    if (text === q) setRound(round + 1);
    else go(link("/sql", { q: text }));
  }

  const onType = (text) => amend({ draft: text === q ? null : text });
  const tools = html`<button type="button" class="primary" title="Ctrl+Enter" onClick=${run}>Run</button>`;
  const download = html`
    <button type="button" disabled=${!result.data || result.stale} onClick=${() => downloadCsv(result.data)}>
      Download CSV
    </button>
  `;
  return html`
    <h1>SQL</h1>
    <div class="sql-columns">
      <${Card} title="Query" tools=${tools}>
        <${TextInput} multiline aria-label="SQL" spellcheck=${false} value=${textOf(params)} onType=${onType} onCommit=${run} />
        ${
          displaced &&
          displaced.draft !== textOf(params) &&
          html`<a href=${link("/sql", displaced)} onClick=${() => setDisplaced()}>Back to the query that you were writing</a>`
        }
      <//>
      ${
        q &&
        html`<${Card} title="Result" tools=${download}>
          ${draft !== undefined && result.data && html`<${Notice} tone="accent">The query has been edited since this result.<//>`}
          <${Loaded} from=${result}>${(found) => html`<${Result} ...${found} />`}<//>
        <//>`
      }
      <${Cookbook} onChoose=${() => draft && setDisplaced({ q, draft })} />
      <${Schema} />
    </div>
  `;
}

function Cookbook({ onChoose }) {
  const entry = ({ sql, question }) =>
    html`<a class="entry" href=${link("/sql", { q: sql })} onClick=${onChoose}>${question}</a>`;
  return html`
    <${Card} title="Cookbook">
      <${Loaded} from=${useApi("v1/cookbook")}>
        ${({ recipes }) => html`<div class="scroll">${recipes.map(entry)}</div>`}
      <//>
    <//>
  `;
}

function Schema() {
  const view = ({ name, parameters, comment, columns }) => html`
    <details>
      <summary><code>${name}${parameters.length > 0 && `(${parameters.map((each) => each.name).join(", ")})`}</code></summary>
      <p class="faint">${comment}</p>
      <dl class="mono">${columns.map((column) => html`<dd>${column.name}</dd><dd class="faint">${column.type}</dd>`)}</dl>
    </details>
  `;
  return html`
    <${Card} title="Schema"><${Loaded} from=${useApi("v1/schema")}>${({ tables }) => html`<div class="scroll">${tables.map(view)}</div>`}<//><//>
  `;
}

function Result({ meta, data }) {
  const version = meta.findIndex((column) => column.name === "version");
  const columns = meta.map(({ name, type }, at) => {
    function cell(row) {
      const value = row[at];
      if (value === null) return html`<span class="faint">NULL</span>`;
      if (name === "agent_id" && typeof value === "string")
        return html`<${AgentLink} id=${value} version=${row[version]} length=${200} />`;
      return html`<${LongText} text=${typeof value === "string" ? value : spelled(value)} shown=${CELL_LENGTH} />`;
    }
    const isWide = data.slice(0, ROWS_SHOWN).some((row) => row[at]?.length > NARROW_LENGTH_MAX);
    return [name, cell, styleOf(name, type) ?? (isWide ? "wide" : "")];
  });
  const cutShort = `, of which ${number(ROWS_SHOWN)} are shown. The CSV has them all.`;
  return html`
    <${Table} tall labelled columns=${columns} rows=${data.slice(0, ROWS_SHOWN)} empty="No rows." />
    ${data.length > 0 && html`<p class="faint entry">${counted(data.length, "row")}${data.length > ROWS_SHOWN && cutShort}</p>`}
  `;
}

function styleOf(name, type) {
  if (/^(Nullable\()?(U?Int|Float|Decimal)/.test(type)) return "number";
  return /Date/.test(type) || name === "agent_id" ? "tight" : undefined;
}
