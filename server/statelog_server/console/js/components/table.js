import { classes, number } from "../lib/format.js";
import { html } from "../lib/preact.js";

// Each column is [heading, function of a row, class], and the classes are number, tight and wide.
// `rowKey` names a row, so that it keeps the focus when others arrive. A `tall` table may be higher
// before it scrolls. On a phone each row becomes a block, unless the table is a `grid`. Numbers keep their
// headings there, and in a `labelled` table all cells do.
export function Table({ columns, rows, rowKey, empty, tall, grid, labelled }) {
  if (!rows.length) return html`<p class="faint">${empty}</p>`;
  const heading = ([name, , style]) => html`<th class=${style}>${name}</th>`;
  const line = (row, at) => html`
    <tr key=${rowKey ? rowKey(row) : at}>
      ${columns.map(
        ([name, cell, style]) =>
          html`<td class=${style} data-label=${typeof name === "string" ? name : null}>${cell(row)}</td>`,
      )}
    </tr>
  `;
  return html`
    <div class=${classes("scroll", tall && "tall")}>
      <table class=${classes(!grid && "blocks", labelled && "labelled")}>
        <thead><tr>${columns.map(heading)}</tr></thead>
        <tbody>${rows.map(line)}</tbody>
      </table>
    </div>
  `;
}

// Pages count from 0.
export function Pager({ page, size, total, onPage }) {
  if (total <= size && !page) return null;
  const last = Math.min(total, (page + 1) * size);
  const shown = page * size < total ? `${number(page * size + 1)} to ${number(last)}` : "None";
  return html`
    <div class="row entry">
      <span class="faint grow">${shown} of ${number(total)}</span>
      <button type="button" disabled=${!page} onClick=${() => onPage(page - 1)}>Previous</button>
      <button type="button" disabled=${last >= total} onClick=${() => onPage(page + 1)}>Next</button>
    </div>
  `;
}
