// The result on screen as a file. Running its query again could give other rows.
// The cells are those of the server's format "csv": see statelog_history/sql/spreadsheet.py.

import { spelled } from "../../lib/json.js";

// A spreadsheet runs a cell that starts like this as a formula, unless it is only a number.
const FORMULA = /^([\t\r\n]|\s*[-+=@＝＋－＠])/;
const NUMBER = /^-?\d+(\.\d+)?([eE][-+]?\d+)?$/;

export function downloadCsv({ meta, data }) {
  const rows = [meta.map((column) => column.name), ...data];
  // An empty line would be read as no row.
  const lines = rows.map((row) => `${row.map(cell).join(",") || '""'}\r\n`);
  // The mark tells a spreadsheet that the file is UTF-8.
  const href = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "statelog.csv" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function cell(value) {
  if (value === null) return "";
  let text = typeof value === "string" ? value : spelled(value);
  if (FORMULA.test(text) && !NUMBER.test(text)) text = `'${text}`;
  return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}
