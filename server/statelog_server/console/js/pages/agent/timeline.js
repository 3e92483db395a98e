import { AlertStatus, alertLink } from "../../components/alert.js";
import { Card } from "../../components/basics.js";
import { Loaded } from "../../components/loaded.js";
import { TextInput } from "../../components/text-input.js";
import { counted, cut, number } from "../../lib/format.js";
import { plainPath } from "../../lib/json.js";
import { html, useLayoutEffect } from "../../lib/preact.js";
import { amend, changed, current } from "../../lib/route.js";
import { branchLink } from "./branches.js";

const MARKS_MAX = 200;
const LONG_STEP = 100;
const RECORDS_AROUND = 9;

// `last` is the latest version of the line on screen.
export function Scrubber({ agent, version, last, alerts, following }) {
  const first = agent.first_version;
  const within = (wanted) => Math.min(last, Math.max(first, wanted));
  const show = (wanted) => amend({ version: within(wanted) });
  // Keys can repeat faster than the page draws, so each step builds on the address, which changes at once.
  const step = (by) => show(within(Number(current().params.version || last)) + by);
  useLayoutEffect(() => {
    function onKey(event) {
      const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      const isTyping = event.target.matches("textarea, select, input:not([type=range])");
      if (!by || event.altKey || event.metaKey || isTyping) return;
      event.preventDefault();
      step(by * (event.shiftKey ? LONG_STEP : 1));
    }
    addEventListener("keydown", onKey);
    return () => removeEventListener("keydown", onKey);
  }, [first, last]);

  function showTyped(text) {
    const digits = text.replace(/^\s*v|[\s,]/gi, "");
    if (/^\d+$/.test(digits)) show(Number(digits));
  }

  const marks = [
    ...agent.checkpoints.slice(-MARKS_MAX).map((each) => [each.version, "good", `Checkpoint ${each.name}`]),
    ...agent.branches.map((each) => [each.first_version, "warn", "A branch leaves", branchLink(agent, each)]),
    ...alerts.map((each) => [each.version, "bad", each.rule, alertLink(each)]),
  ].filter(([at]) => first <= at && at <= last);
  const mark = ([at, tone, name, href]) => html`
    <a key=${href ?? name + at} class=${tone} title=${`${name} at version ${at}`}
      href=${href ?? changed({ version: at })} style=${{ left: `${(100 * (at - first)) / (last - first || 1)}%` }} />
  `;
  const tools = html`
    <div class="scrubber">
      <div class="marks">${marks.map(mark)}</div>
      <input type="range" aria-label="Scrub through versions" min=${first} max=${last} value=${version}
        onInput=${(event) => show(Number(event.target.value))} />
    </div>
    <span class="faint hint" title="The arrow keys step by one version, and with Shift by ${LONG_STEP}.">← → to step</span>
    <button type="button" aria-label="Previous version" disabled=${version <= first} onClick=${() => step(-1)}>‹</button>
    <${TextInput} aria-label="Version" inputmode="numeric" size="7" value=${version} onCommit=${showTyped} />
    <button type="button" aria-label="Next version" disabled=${version >= last} onClick=${() => step(1)}>›</button>
    <button type="button" disabled=${following} onClick=${() => amend({ version: null })}>
      ${following ? "Following" : "Follow"} the latest, ${number(last)}
    </button>
  `;
  return html`
    <section class="card" aria-label="Timeline">
      <div class="row timeline"><h2>Timeline</h2>${tools}</div>
      ${first > 0 && html`<span class="faint">Versions before ${number(first)} have expired, or have not arrived.</span>`}
    </section>
  `;
}

export function Records({ from, version }) {
  const line = (record) => html`
    <a key=${record.version} href=${changed({ version: record.version })} title=${cut(record.intent)}
      aria-current=${record.version === version ? "true" : null}>
      <span class="faint">${record.version}</span>
      <span class=${record.problem ? "bad" : ""}>${titleOf(record)}</span>
    </a>
  `;
  const isNear = (record) => Math.abs(record.version - version) <= RECORDS_AROUND;
  return html`
    <${Card} title="Records">
      <${Loaded} from=${from}>
        ${({ records }) => html`<div class="records">${records.filter(isNear).map(line)}</div>`}
      <//>
    <//>
  `;
}

function titleOf({ kind, intent, cause, ops }) {
  const what = intent || cause?.name || cause?.kind || (kind === "mutate" && plainPath(ops[0]?.path ?? ""));
  return cut([kind !== "mutate" && `[${kind}]`, what].filter(Boolean).join(" ")) || "mutate";
}

export function Landmarks({ agent, alerts }) {
  const entries = [
    ...alerts.map((alert) => [
      alert.id,
      html`<a href=${alertLink(alert)}>v${alert.version}</a> ${alert.rule} <${AlertStatus} alert=${alert} />`,
    ]),
    ...agent.branches.map((branch) => [
      branch.writer + branch.reason,
      html`<a href=${branchLink(agent, branch)}>v${branch.first_version}</a> <span class="warn">Branch</span> of${" "}
        ${counted(branch.records, "record")} by writer <code>${branch.writer}</code>: ${branch.reason}`,
    ]),
    ...agent.checkpoints
      .toReversed()
      .map(({ version, name }) => [
        version,
        html`<a href=${changed({ version, writer: null })}>v${version}</a> <span class="good">Checkpoint</span> ${cut(name)}`,
      ]),
  ];
  if (!entries.length) return null;
  return html`
    <${Card} title="Alerts and checkpoints">
      <div class="scroll">${entries.map(([key, entry]) => html`<div key=${key} class="entry">${entry}</div>`)}</div>
    <//>
  `;
}
