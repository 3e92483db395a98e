// A state as a tree. Only what is open is drawn, and a long container shows a window of its items.

import { cut, number } from "../lib/format.js";
import { childPath, isContainer, spelled } from "../lib/json.js";
import { html, useState } from "../lib/preact.js";

const WINDOW = 50;
const OPENED_MAX = 40;
const TEXT_SHOWN = 240;

function above(paths) {
  return new Set(paths.flatMap((path) => [...path.matchAll(/\//g)].map(({ index }) => path.slice(0, index))));
}

// `marked` are the paths that changed, and `touched` further ones whose parents did.
export function Tree({ value, marked, touched = [], chosen, onChoose }) {
  const all = [...marked, ...touched];
  const opened = above([...all.slice(0, OPENED_MAX), chosen ?? ""]);
  const shared = { marked: new Set(marked), holding: above(all), opened, chosen, onChoose };
  if (!isContainer(value) || !Object.keys(value).length) {
    return html`<ul class="tree mono"><${Node} name="state" path="" value=${value} shared=${shared} /></ul>`;
  }
  return html`<ul class="tree mono"><${Children} path="" value=${value} shared=${shared} /></ul>`;
}

function Children({ path, value, shared }) {
  const [more, setMore] = useState({ before: 0, after: 0 });
  const keys = Object.keys(value);
  const paths = keys.map((key) => childPath(path, key));
  const first = paths.findIndex(
    (each) => shared.marked.has(each) || shared.opened.has(each) || each === shared.chosen,
  );
  const start = Math.max(0, (first < WINDOW ? 0 : first - 3) - more.before);
  const end = Math.min(keys.length, start + more.before + WINDOW + more.after);
  const rest = (count, side) =>
    count > 0 &&
    html`<li><button class="plain accent" onClick=${() => setMore({ ...more, [side]: more[side] + 4 * WINDOW })}>${number(count)} more…</button></li>`;
  return html`${rest(start, "before")}
    ${keys.slice(start, end).map((key, at) => html`<${Node} key=${key} name=${key} path=${paths[start + at]} value=${value[key]} shared=${shared} />`)}
    ${rest(keys.length - end, "after")}`;
}

function Node({ name, path, value, shared }) {
  const [toggled, setToggled] = useState();
  const size = isContainer(value) ? Object.keys(value).length : 0;
  const long = typeof value === "string" && value.length > TEXT_SHOWN;
  const small = size <= 8 && (shared.marked.has(path) || path.lastIndexOf("/") === 0);
  const open = toggled ?? (size > 0 && (shared.opened.has(path) || small));
  const style = [
    shared.marked.has(path) && "changed",
    shared.holding.has(path) && "holds",
    shared.chosen === path && "chosen",
  ];
  let shown;
  if (size)
    shown = html`<span class="faint">${Array.isArray(value) ? `[${number(size)}]` : `{${number(size)}}`}</span>`;
  else if (typeof value === "string")
    shown = html`<span class="string">"${open ? value : cut(value, TEXT_SHOWN)}"</span>`;
  else shown = html`<span class="scalar">${spelled(value)}</span>`;
  return html`<li>
    <div class="node ${style.filter(Boolean).join(" ")}" data-path=${path}>
      ${
        size || long
          ? html`<button class="plain fold" aria-expanded=${open} aria-label=${`Open or close ${cut(name, 40)}`} onClick=${() => setToggled(!open)}>${open ? "▾" : "▸"}</button>`
          : html`<span class="fold" />`
      }
      <button class="plain" title="Show what changed this" onClick=${() => shared.onChoose(path)}><span class="key">${cut(name)}</span>: ${shown}</button>
    </div>
    ${open && size > 0 && html`<ul><${Children} path=${path} value=${value} shared=${shared} /></ul>`}
  </li>`;
}
