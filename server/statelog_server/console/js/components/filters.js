// Filters that live in the address. Changing one goes back to the first page of every list.

import { distinctLabels } from "../lib/labels.js";
import { html } from "../lib/preact.js";
import { amend, changed, current, go } from "../lib/route.js";
import { useApi } from "../lib/use-api.js";
import { TextInput } from "./text-input.js";

const PAGE_MAX = 1_000_000;

export const RANGES = ["5m", "15m", "1h", "6h", "24h", "7d", "30d"];

export const pageOf = (text) => Math.min(Math.max(0, parseInt(text, 10) || 0), PAGE_MAX);

// A list's page is in the parameter `page`, or in `page.NAME` where there are several lists.
function firstPages() {
  const names = Object.keys(current().params).filter((name) => /^page($|\.)/.test(name));
  return Object.fromEntries(names.map((name) => [name, null]));
}

// Each option is [value, label], and the empty value removes the parameter. So does a choice to `clears`.
export function Filter({ label, name, value = "", options, clears = [] }) {
  const all = options.some(([each]) => each === value) ? options : [...options, [value, value]];
  const cleared = Object.fromEntries(clears.map((each) => [each, null]));
  const onChange = ({ target }) => go(changed({ ...firstPages(), ...cleared, [name]: target.value || null }));
  return html`<select aria-label=${label} value=${value} onChange=${onChange}>
    ${all.map(([each, text]) => html`<option key=${each} value=${each}>${text}</option>`)}
  </select>`;
}

// Offers every type that the log has, however long ago it last wrote.
export function TypeFilter({ value }) {
  const rows = useApi("v1/fleet/types", {}, { every: 15 }).data?.rows ?? [];
  const types = rows.map((row) => row.agent_type).filter(Boolean);
  const options = [["", "All types"], ...distinctLabels(types.sort(), 40)];
  return html`<${Filter} label="Agent type" name="type" value=${value} options=${options} />`;
}

export function SearchFilter({ label, placeholder, value }) {
  const onType = (text) => amend({ ...firstPages(), search: text || null });
  return html`<${TextInput} type="search" size="30" maxlength="2000" aria-label=${label}
    placeholder=${placeholder} value=${value} onType=${onType} />`;
}
