// A state as a tree. Only what is open is drawn, and a long container shows the items near those that matter.

import { classes, cut, cutMiddle, number } from "../lib/format.js";
import { childPath, isContainer, plainKey, spelled, tagged, withoutLastTag } from "../lib/json.js";
import { html, useState } from "../lib/preact.js";
import { TypeName } from "./value.js";

const ITEMS_SHOWN = 50;
const ITEMS_AT_A_CLICK = 200;
const ITEMS_AROUND = 3;
const OPENED_MAX = 40;
const SMALL_SIZE_MAX = 8;
const TEXT_SHOWN = 240;
const PREVIEWED_ITEMS = 4;

function above(paths) {
  return new Set(paths.flatMap((path) => [...path.matchAll(/\//g)].map(({ index }) => path.slice(0, index))));
}

// `marked` are the paths that changed, and `touched` further ones whose parents did.
// The first few of those are unfolded, as is the `chosen` one. onChoose(path) is called at a click.
export function Tree({ value, marked, touched = [], chosen: given, onChoose }) {
  const chosen = given && withoutLastTag(given);
  const all = [...marked, ...touched];
  const targets = [...all.slice(0, OPENED_MAX), ...(chosen ? [chosen] : [])];
  const opened = above(targets);
  const shared = {
    marked: new Set(marked.map(withoutLastTag)),
    holding: above(all.map(withoutLastTag)),
    opened,
    wanted: new Set([...opened, ...targets]),
    toChosen: new Set(chosen ? [...above([chosen]), chosen] : []),
    chosen,
    onChoose,
  };
  const { size, ...inside } = insideOf("", value);
  return html`
    <ul class="tree mono">
      ${size ? html`<${Children} ...${inside} shared=${shared} />` : html`<${Node} name="state" path="" value=${value} shared=${shared} />`}
    </ul>
  `;
}

// The items of a value, and their path. Those of a tuple, a set or the like lie under its tag.
function insideOf(path, value) {
  const special = tagged(value);
  if (special) return insideOf(childPath(path, special.tag), special.content);
  return { path, value, size: isContainer(value) ? Object.keys(value).length : 0 };
}

function Children({ path, value, shared }) {
  // The stretches that the user has asked for, as [start, end].
  const [asked, setAsked] = useState([]);
  const keys = Object.keys(value);
  const paths = keys.map((key) => childPath(path, key));
  const wanted = paths.flatMap((each, at) => (shared.wanted.has(each) ? [at] : []));
  const stretches = [
    [0, wanted[0] >= ITEMS_SHOWN ? 0 : ITEMS_SHOWN],
    ...wanted.map((at) => [at - ITEMS_AROUND, at + ITEMS_AROUND + 1]),
    ...asked,
    [keys.length, keys.length],
  ].sort(([one], [other]) => one - other);

  function leftOut(start, end) {
    // At the top, the items next to those on screen come first.
    const from = start === 0 ? Math.max(0, end - ITEMS_AT_A_CLICK) : start;
    const ask = () => setAsked([...asked, [from, from + ITEMS_AT_A_CLICK]]);
    return html`
      <li key=${`/${start}`}><button type="button" class="plain accent" onClick=${ask}>${number(end - start)} more…</button></li>
    `;
  }

  const rows = [];
  let next = 0;
  for (const [start, end] of stretches) {
    if (start > next && next < keys.length) rows.push(leftOut(next, start));
    for (next = Math.max(next, start); next < Math.min(end, keys.length); next++) {
      const key = keys[next];
      rows.push(
        html`<${Node} key=${paths[next]} name=${plainKey(key)} path=${paths[next]} value=${value[key]} shared=${shared} />`,
      );
    }
  }
  return rows;
}

function Node({ name, path, value, shared }) {
  const [toggled, setToggled] = useState();
  const { size, ...inside } = insideOf(path, value);
  const text = size ? "" : typeof value === "string" ? value : spelled(value);
  const folds = size > 0 || text.length > TEXT_SHOWN;
  const small = size <= SMALL_SIZE_MAX && (shared.marked.has(path) || path.lastIndexOf("/") === 0);
  const leadsToChosen = shared.toChosen.has(path);
  // What the user has folded opens again for a newly chosen field.
  const byUser = leadsToChosen && toggled?.chosen !== shared.chosen ? undefined : toggled?.open;
  const open = byUser ?? (leadsToChosen || (size > 0 && (shared.opened.has(path) || small)));
  const style = classes(
    "node",
    shared.marked.has(path) && "changed",
    shared.holding.has(path) && "holds",
    shared.chosen === path && "chosen",
  );

  const visible = open ? text : cut(text, TEXT_SHOWN);
  let shown = html`<span class="scalar">${visible}</span>`;
  if (size) shown = html`<span class="faint">${sizeOf(inside.value)}</span>`;
  else if (typeof value === "string") shown = html`<span class="string">"${visible}"</span>`;
  const fold = html`
    <button type="button" class="plain fold" aria-expanded=${open} aria-label=${`Open or close ${cut(name, 40)}`}
      onClick=${() => setToggled({ open: !open, chosen: shared.chosen })}>${open ? "▾" : "▸"}</button>
  `;
  return html`
    <li>
      <div class=${style} data-path=${path}>
        ${folds ? fold : html`<span class="fold" />`}
        <button type="button" class="plain" title="Show what changed this" onClick=${() => shared.onChoose(path)}>
          <span class="key">${cutMiddle(name, 200)}</span>: ${shown}<${TypeName} value=${value} />
        </button>
        ${size > 0 && !open && html`<span class="faint preview">${preview(inside.value)}</span>`}
      </div>
      ${open && size > 0 && html`<ul><${Children} ...${inside} shared=${shared} /></ul>`}
    </li>
  `;
}

function sizeOf(container) {
  const size = number(Object.keys(container).length);
  return Array.isArray(container) ? `[${size}]` : `{${size}}`;
}

// The first items of a folded container, so that its siblings can be told apart.
function preview(container, depth = 0) {
  function brief(key) {
    const item = container[key];
    const { size, value } = insideOf("", item);
    let text;
    if (!size) text = cut(spelled(typeof item === "string" ? item.slice(0, 100) : item), 80);
    else text = depth ? sizeOf(value) : `(${preview(value, 1)})`;
    return Array.isArray(container) ? text : `${plainKey(key)}: ${text}`;
  }
  const keys = Object.keys(container);
  return keys.slice(0, PREVIEWED_ITEMS).map(brief).join(", ") + (keys.length > PREVIEWED_ITEMS ? ", …" : "");
}
