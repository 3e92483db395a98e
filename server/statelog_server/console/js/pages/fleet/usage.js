// Cost, tokens and failed runs, by type, model or tag.

import { Card, Tabs } from "../../components/basics.js";
import { Filter } from "../../components/filters.js";
import { Loaded } from "../../components/loaded.js";
import { SteadyTable } from "../../components/steady-table.js";
import { counted, number } from "../../lib/format.js";
import { html } from "../../lib/preact.js";
import { changed } from "../../lib/route.js";
import { useApi } from "../../lib/use-api.js";

const ROWS_MAX = 50;
const KEYS = { type: "Type", model: "Model", tag: "Tag" };
const ORDERS = [
  ["", "Costliest first"],
  ["tokens", "Most tokens first"],
  ["failed_runs", "Most failed runs first"],
];
const OVERLAPS = {
  model: "A run counts for each model that it called.",
  tag: "An agent counts under each of its tags, so the rows add up to more than the fleet.",
};

// These sums read every call of the range's agents.
export const USAGE_REFRESH = { every: 30, timeoutSeconds: 120 };

function dollars(amount) {
  const digits = amount > 0 && amount < 0.01 ? { maximumSignificantDigits: 2 } : {};
  return amount.toLocaleString("en", { style: "currency", currency: "USD", ...digits });
}

// A sum that leaves out calls without a price is only the least that was spent.
export function cost({ cost_usd: known, unpriced }) {
  if (known === null) return unpriced ? "unknown" : "–";
  return `${unpriced ? "≥ " : ""}${dollars(known)}`;
}

export function Usage({ scope, params }) {
  const by = Object.hasOwn(KEYS, params.by) ? params.by : "type";
  const found = useApi(
    "v1/fleet/usage",
    { ...scope, by, order: params.usage, limit: ROWS_MAX },
    USAGE_REFRESH,
  );
  const tabs = Object.keys(KEYS).map((key) => ({
    label: `By ${key}`,
    href: changed({ by: key }),
    current: key === by,
  }));
  const tools = html`
    <${Tabs} label="Sum by" tabs=${tabs} />
    <${Filter} label="Order of the sums" name="usage" value=${params.usage} options=${ORDERS} />
  `;
  // Model calls that report no tokens have used some all the same.
  const tokens = (name) => (row) =>
    row.input_tokens + row.output_tokens ? number(row[name]) : row.llm_calls ? "unknown" : "–";
  const columns = [
    [KEYS[by], (row) => html`<${Key} by=${by} name=${row.key} />`, "subject usage-key"],
    ["Cost", (row) => html`<${Cost} row=${row} />`, "number"],
    ["Tokens in", tokens("input_tokens"), "number"],
    ["Tokens out", tokens("output_tokens"), "number"],
    ["Model calls", (row) => number(row.llm_calls), "number"],
    by !== "model" && ["Tool calls", (row) => number(row.tool_calls), "number"],
    ["Failed calls", (row) => number(row.errors), "number"],
    ["Failed runs", (row) => html`<${FailedRuns} row=${row} />`, "number"],
    ["Agents", (row) => number(row.agents), "number"],
  ];
  const list = ({ rows }) => {
    const notes = [
      rows.length === ROWS_MAX && `These are the first ${ROWS_MAX}.`,
      rows.length > 0 && OVERLAPS[by],
      rows.some((row) => row.unpriced) &&
        "A call's cost is unknown if it reports no tokens, or if its model has no price. Add prices with statelog serve --prices.",
    ].filter(Boolean);
    return html`
      <${SteadyTable} key=${JSON.stringify([scope, by, params.usage])} columns=${columns.filter(Boolean)} rows=${rows} rowKey=${(row) => row.key}
        empty="No call or run in this range." />
      ${notes.length > 0 && html`<div class="entry faint">${notes.join(" ")}</div>`}
    `;
  };
  return html`<${Card} title="Cost, tokens and runs" tools=${tools}><${Loaded} from=${found}>${list}<//><//>`;
}

function Key({ by, name }) {
  if (!name) return html`<span class="faint">${by === "model" ? "model not named" : `no ${by}`}</span>`;
  if (by === "model") return name;
  const filter = by === "type" ? { type: name } : { search: name, show: "agents" };
  return html`<a href=${changed({ ...filter, page: null })}>${name}</a>`;
}

function Cost({ row }) {
  const title = row.unpriced ? `${counted(row.unpriced, "call")} without a price` : null;
  return html`<span class=${row.cost_usd === null ? "faint" : null} title=${title}>${cost(row)}</span>`;
}

function FailedRuns({ row: { runs, failed_runs: failed } }) {
  if (!runs) return html`<span class="faint">no runs</span>`;
  return html`<span class=${failed ? "bad" : null}>${number(failed)}</span> <span class="faint">of ${number(runs)}</span>`;
}
