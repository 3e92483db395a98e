import { html, useRef, useState } from "../lib/preact.js";
import { Table } from "./table.js";

// A Table of live rows that keeps them in their places while the focus is on one. Otherwise a storm
// would push that row off the page. The rows' contents still refresh, as long as the server sends them.
// Give it a new `key` when the user asks for other rows.
export function SteadyTable({ rows, rowKey, ...properties }) {
  const holder = useRef();
  const shown = useRef(rows);
  const [, redraw] = useState();
  const latest = new Map(rows.map((row) => [rowKey(row), row]));
  const isHeld = holder.current?.contains(document.activeElement);
  shown.current = isHeld ? shown.current.map((row) => latest.get(rowKey(row)) ?? row) : rows;
  const isBehind = shown.current.length !== rows.length || shown.current.some((row, at) => row !== rows[at]);

  function catchUp() {
    shown.current = rows;
    redraw({});
  }

  return html`
    <div class="steady" ref=${holder}><${Table} ...${properties} rows=${shown.current} rowKey=${rowKey} /></div>
    ${
      isBehind &&
      html`<p class="entry warn kept-in-place" role="status">
        This list has changed, and is kept in place while you are in it.${" "}
        <button type="button" class="plain accent" onClick=${catchUp}>Show the latest</button>
      </p>`
    }
  `;
}
