// Finds a text in what agents held or had in a call.

import { Card, PageHeading } from "../../components/basics.js";
import { Filter, RANGES, TypeFilter } from "../../components/filters.js";
import { Loaded } from "../../components/loaded.js";
import { TextInput } from "../../components/text-input.js";
import { counted } from "../../lib/format.js";
import { html, useEffect, useState } from "../../lib/preact.js";
import { changed, go } from "../../lib/route.js";
import { useApi } from "../../lib/use-api.js";
import { Hits } from "./hits.js";

const PAGE = 50;
const TEXT_LENGTH_MAX = 200;
const TIMEOUT_SECONDS = 120;
const PARTS = [
  ["", "States and calls"],
  ["state", "Written to the state"],
  ["removed", "Removed from the state"],
  ["input", "Inputs of calls"],
  ["output", "Outputs of calls"],
  ["error", "Errors of calls"],
];
const TIMES = [["", "All time"], ...RANGES.map((range) => [range, `Last ${range}`])];

// The address's `page` is a cursor. Filters drop it as they drop any page.
export function SearchPage({ params: { q = "", agent, type, tag, part, range, page } }) {
  const body = {
    text: q,
    agent,
    type,
    tag: tag && [tag],
    part: part && [part],
    since: range && `${range} ago`,
    cursor: page,
    limit: PAGE,
  };
  const isAsked = q.trim() !== "";
  const found = useApi(isAsked && "v1/search", {}, { body, retry: false, timeoutSeconds: TIMEOUT_SECONDS });

  // A search is costly, so it waits for Enter or the button. The same search again looks for new hits.
  function onSubmit(event) {
    event.preventDefault();
    const form = new FormData(event.currentTarget);
    const typed = Object.fromEntries(["q", "agent", "tag"].map((name) => [name, form.get(name) || null]));
    const address = changed({ ...typed, page: null });
    if (address === changed({})) found.reload();
    else go(address);
  }

  return html`
    <${PageHeading} title="Search" />
    <form class="card search-form" role="search" onSubmit=${onSubmit}>
      <div class="row">
        <${Field} name="q" value=${q} type="search" aria-label="Text to find" autofocus
          maxlength=${TEXT_LENGTH_MAX} placeholder="An address, an order number, a few words" />
        <button type="submit" class="primary">Search</button>
      </div>
      <div class="row">
        <${Filter} label="Where to look" name="part" value=${part} options=${PARTS} />
        <${TypeFilter} value=${type} />
        <${Filter} label="Range of time" name="range" value=${range} options=${TIMES} />
        <${Field} name="agent" value=${agent} aria-label="Agent's id" placeholder="Agent's id" />
        <${Field} name="tag" value=${tag} aria-label="Tag" placeholder="tag=value" />
      </div>
    </form>
    ${isAsked ? html`<${Results} found=${found} isFirstPage=${!page} />` : html`<${Introduction} />`}
  `;
}

// Keeps what was typed until it is submitted, also while the focus is elsewhere.
function Field({ value = "", ...attributes }) {
  const [typed, setTyped] = useState(value);
  useEffect(() => setTyped(value), [value]);
  return html`<${TextInput} ...${attributes} value=${typed} onType=${setTyped} />`;
}

function Results({ found, isFirstPage }) {
  if (found.stale || (!found.data && !found.error))
    return html`<p class="faint" role="status">Searching…</p>`;
  const page = ({ hits, next }) => html`
    <div class="stack">
      <p class="faint" role="status">${summary(hits, next, isFirstPage)}</p>
      <${Hits} hits=${hits} />
      <div class="row">
        ${!isFirstPage && html`<a href=${changed({ page: null })}>First page</a>`}
        <span class="grow" />
        ${next && html`<button type="button" onClick=${() => go(changed({ page: next }))}>${hits.length < PAGE ? "Search on" : "Next page"}</button>`}
      </div>
    </div>
  `;
  return html`<${Loaded} from=${found}>${page}<//>`;
}

function summary(hits, next, isFirstPage) {
  const more = hits.length < PAGE ? " Part of the log is still to be searched." : " There are more.";
  if (!hits.length && next) return `Nothing so far.${more}`;
  if (!hits.length) return isFirstPage ? "The text was not found." : "There are no more hits.";
  const agents = new Set(hits.map((hit) => hit.agent_id)).size;
  const here = next || !isFirstPage ? " on this page" : "";
  return `${counted(hits.length, "hit")} in ${counted(agents, "agent")}${here}.${next ? more : ""}`;
}

function Introduction() {
  return html`
    <${Card} title="What a search finds">
      <p>Any text that an agent held or had in a call: initial states, removed values, keys, numbers, streamed
        text, and the inputs, outputs and errors of calls.</p>
      <p class="faint">Case is ignored, and no character has a special meaning. Masked text cannot be found.
        For a value that was made a pseudonym, search for the pseudonym.</p>
    <//>
  `;
}
