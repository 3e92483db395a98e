// An agent's state at one version, with the record that made it. Beside `version`, the address may hold:
//
//   path    the chosen field, which is unfolded, in view, and has its blame shown
//   side    "before" if that field is one of the earlier state, or "after". Without it, a path that
//           this version removed means the value that was removed.
//   from    a version, or any other point, to compare with
//   writer  the branch to show in place of the main line
//   plot    the versions that the field's plot is zoomed to

import { Card, Notice } from "../../components/basics.js";
import { Loaded } from "../../components/loaded.js";
import { TextInput } from "../../components/text-input.js";
import { Tree } from "../../components/tree.js";
import { isNumber, valueAt, withoutLastTag } from "../../lib/json.js";
import { html, useLayoutEffect, useMemo, useRef } from "../../lib/preact.js";
import { amend, changed, go } from "../../lib/route.js";
import { reveal } from "../../lib/scroll.js";
import { useApi } from "../../lib/use-api.js";
import { Blame } from "./blame.js";
import { BranchNotice, branchOf } from "./branches.js";
import { Difference, Mutation } from "./mutation.js";
import { mayShift, placesOf } from "./places.js";
import { Plot } from "./plot.js";
import { Landmarks, Records, Scrubber } from "./timeline.js";

const RECORDS_PAGE = 20;
const RECORDS_MARGIN = 10;
const SCRUBBED = { settleMs: 60 };
const VALUES = { ...SCRUBBED, exact: true };
const NO_STEPS = [];

export function StateView({ agent, version, params }) {
  const line = { agent: agent.agent_id, writer: params.writer };
  const last = branchOf(agent, params)?.last_version ?? agent.version;
  const following = !params.version;
  const alerts = useApi("v1/alerts", { agent: line.agent, limit: 100 }, { every: 5 }).data?.alerts ?? [];
  const { log, recordAt } = useRecords(line, version, last);
  // A link can be ahead of the store, so a version that is not there yet is asked for again as it grows.
  const state = useApi("v1/state", { ...line, version }, { ...VALUES, watch: Math.min(version, last) });
  const difference = useApi(
    params.from && "v1/diff",
    { ...line, from: params.from, to: version, old: true },
    VALUES,
  );

  // The answers come one by one, and marks must belong to the state that is on screen.
  const shown = state.data?.version;
  const steps =
    (params.from ? difference.data?.to === shown && difference.data?.patch : recordAt(shown)?.ops) ||
    NO_STEPS;
  const places = useMemo(() => placesOf(steps, state.data?.state), [steps, state.data]);
  const removed = params.path === undefined || params.side ? undefined : places.removed(params.path);
  const inBefore = removed !== undefined || (params.side === "before" && params.path !== undefined);

  let earlier;
  if (params.from) earlier = difference.data?.from;
  else if ((params.alert || inBefore) && shown > agent.first_version) earlier = shown - 1;
  const before = useApi(earlier !== undefined && "v1/state", { ...line, version: earlier }, VALUES);
  const side = inBefore && earlier !== undefined ? "before" : "after";
  const path = removed ?? params.path;

  // An item of a list is named by its place, so its address must hold the version too.
  function choose(field) {
    const isPinned = field.side === "before" || mayShift(field.path);
    return changed({
      path: field.path,
      plot: null,
      ...(isPinned ? { side: field.side, version: shown } : { side: null }),
    });
  }
  const linkTo = (at) => steps !== NO_STEPS && places.fieldOf(at) && choose(places.fieldOf(at));
  const tree = (name, from, title) => html`
    <${StateTree} key=${name} from=${from} title=${earlier !== undefined && title} marks=${places[name]}
      chosen=${side === name ? path : undefined}
      following=${following} onChoose=${(path) => go(choose({ path, side: name }))} />
  `;
  const compare = html`
    <${TextInput} aria-label="Compare with" placeholder="Compare with a version" size="20" value=${params.from}
      onCommit=${(text) => amend({ from: text.trim() || null })} />
  `;

  const field = {
    agent,
    line,
    path: path && withoutLastTag(path),
    version: side === "before" ? earlier : version,
  };
  const value =
    path === undefined ? undefined : valueAt((side === "before" ? before : state).data?.state, field.path);
  const blame = html`
    <${Blame} key="blame" ...${field} following=${following && side === "after"}>
      ${removed !== undefined && html`<${Notice} tone="accent">Version ${shown} no longer has this value.<//>`}
      ${isNumber(value) && html`<${Plot} ...${field} zoom=${params.plot} />`}
    <//>
  `;
  const record = recordAt(version);
  return html`
    <${BranchNotice} agent=${agent} version=${version} writer=${params.writer} />
    <${Scrubber} ...${{ agent, version, last, alerts, following }} />
    <div class="agent-columns">
      <div class="stack">
        <${Landmarks} agent=${agent} alerts=${alerts} />
        <${Records} from=${log} version=${version} />
      </div>
      <${Card} title="State" tools=${compare}>
        <div class="trees">
          ${earlier !== undefined && tree("before", before, params.from ? "Compared with" : "Just before")}
          ${tree("after", state, params.from ? "Chosen" : "After")}
        </div>
      <//>
      <div class="stack">
        ${path !== undefined && blame}
        ${params.from && html`<${Difference} key="difference" from=${difference} linkTo=${linkTo} />`}
        ${
          record &&
          html`<${Mutation} key=${record.hash} id=${line.agent} record=${record} onBranch=${line.writer !== undefined}
            linkTo=${steps === record.ops ? linkTo : undefined} />`
        }
      </div>
    </div>
  `;
}

// The records around a version. One page serves many steps.
function useRecords(line, version, last) {
  const start = Math.floor(version / RECORDS_PAGE) * RECORDS_PAGE;
  const range = {
    first: Math.max(0, start - RECORDS_MARGIN),
    last: Math.min(last, start + RECORDS_PAGE + RECORDS_MARGIN),
  };
  const log = useApi("v1/log", { ...line, ...range }, SCRUBBED);
  const within = (found, wanted) => found.data?.records.find((record) => record.version === wanted);
  // Very large records fill a page before it has come to this one, and a gap may fail it.
  const isLeftOut = !log.stale && version <= last && !within(log, version);
  const alone = useApi(isLeftOut && "v1/log", { ...line, first: version, last: version }, SCRUBBED);
  return { log, recordAt: (wanted) => within(log, wanted) ?? within(alone, wanted) };
}

// It scrolls to a newly chosen field, or else to each version's change. While it follows, only at first.
function StateTree({ from, title, marks, chosen, following, onChoose }) {
  const box = useRef();
  const revealed = useRef();
  useLayoutEffect(() => {
    if (from.stale || !box.current) return;
    // Marks and a title arrive after the state, and move its rows.
    const subject = JSON.stringify([chosen, title, following || [from.data.version, marks.marked.length]]);
    const target = box.current.querySelector(chosen === undefined ? ".changed" : ".chosen");
    if (!target || revealed.current?.subject === subject) return;
    reveal(target, box.current, { onPage: chosen !== undefined && revealed.current?.chosen !== chosen });
    revealed.current = { subject, chosen };
  });
  const content = (data) => html`
    ${title && html`<p class="faint">${title}, version ${data.version}</p>`}
    <div class="scroll tall" ref=${box}>
      <${Tree} value=${data.state} ...${marks} chosen=${chosen} onChoose=${onChoose} />
    </div>
  `;
  return html`<div><${Loaded} from=${from}>${content}<//></div>`;
}
