import { AgentLink, Card, Problem } from "../../components/basics.js";
import { Loaded } from "../../components/loaded.js";
import { Table } from "../../components/table.js";
import { cut, number } from "../../lib/format.js";
import { spelled } from "../../lib/json.js";
import { html, useEffect, useRef, useState } from "../../lib/preact.js";
import { link } from "../../lib/route.js";
import { token } from "../../lib/token.js";
import { useApi } from "../../lib/use-api.js";

const FIRST =
  "SELECT time, agent_id, version, intent, path, old, new\nFROM changes\nWHERE time > now() - INTERVAL 1 HOUR\nORDER BY time DESC\nLIMIT 100";
const ROWS_SHOWN = 1000;

export function SqlPage({ params: { q } }) {
  const editor = useRef();
  const [round, setRound] = useState(0);
  const [failure, setFailure] = useState();
  const result = useApi(q && "v1/sql", { round }, { body: { sql: q }, exact: true });
  const [schema, cookbook] = [useApi("v1/schema"), useApi("v1/cookbook")];
  useEffect(() => {
    editor.current.value = q ?? FIRST;
  }, [q]);

  function run() {
    setFailure();
    if (editor.current.value === q) setRound(round + 1);
    location.hash = link("/sql", { q: editor.current.value });
  }
  async function download() {
    const file = await (
      await fetch("v1/sql", {
        method: "POST",
        headers: { Authorization: `Bearer ${token()}`, "Content-Type": "application/json" },
        body: JSON.stringify({ sql: editor.current.value, format: "csv" }),
      })
    ).blob();
    const href = URL.createObjectURL(file);
    Object.assign(document.createElement("a"), { href, download: "statelog.csv" }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }

  const tools = html`<button onClick=${() => download().then(setFailure, setFailure)}>Download CSV</button><button class="primary" title="Ctrl+Enter" onClick=${run}>Run</button>`;
  return html`<h1>SQL</h1><div class="sql-columns">
    <div class="stack">
      <${Card} title="Query" tools=${tools}>
        <textarea ref=${editor} aria-label="SQL" spellcheck=${false} onKeyDown=${(event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && run()} />
        ${failure && html`<${Problem} error=${failure} />`}
      <//>
      ${q && html`<${Card} title="Result"><${Loaded} from=${result}>${(found) => html`<${Result} ...${found} />`}<//><//>`}
    </div>
    <div class="stack">
      <${Card} title="Cookbook"><${Loaded} from=${cookbook}>${({ recipes }) => html`<div class="scroll">
        ${recipes.map((recipe) => html`<a class="entry" href=${link("/sql", { q: recipe.sql })}>${recipe.question}</a>`)}
      </div>`}<//><//>
      <${Card} title="Schema"><${Loaded} from=${schema}>${({ tables }) =>
        tables.map(
          (table) => html`<details>
        <summary><code>${table.name}${table.parameters.length > 0 && `(${table.parameters.map((each) => each.name).join(", ")})`}</code></summary>
        <p class="faint">${table.comment}</p>
        <dl class="mono">${table.columns.map((column) => html`<dd>${column.name}</dd><dd class="faint">${column.type}</dd>`)}</dl>
      </details>`,
        )}<//><//>
    </div>
  </div>`;
}

function Result({ meta, data }) {
  const version = meta.findIndex((column) => column.name === "version");
  const columns = meta.map(({ name, type }, at) => {
    function cell(row) {
      const value = row[at];
      if (value === null) return html`<span class="faint">NULL</span>`;
      if (name === "agent_id" && typeof value === "string")
        return html`<${AgentLink} id=${value} version=${row[version]} />`;
      return cut(typeof value === "string" ? value : spelled(value), 500);
    }
    return [
      name,
      cell,
      /^(Nullable\()?(U?Int|Float|Decimal)/.test(type)
        ? "number"
        : /Date/.test(type) || name === "agent_id"
          ? "tight"
          : "",
    ];
  });
  return html`<${Table} tall columns=${columns} rows=${data.slice(0, ROWS_SHOWN)} empty="No rows." />
    ${data.length > 0 && html`<p class="faint entry">${number(data.length)} row${data.length > 1 && "s"}${data.length > ROWS_SHOWN && `, of which ${number(ROWS_SHOWN)} are shown. The CSV has them all.`}</p>`}`;
}
