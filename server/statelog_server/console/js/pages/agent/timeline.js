import { alertLink } from "../../components/alert.js";
import { Card } from "../../components/basics.js";
import { Loaded } from "../../components/loaded.js";
import { cut, number } from "../../lib/format.js";
import { html, useEffect, useRef } from "../../lib/preact.js";
import { amend, changed, current } from "../../lib/route.js";

const MARKS_MAX = 200;

export function Scrubber({ agent, version, alerts, following }) {
  const { first_version: first, version: last } = agent;
  // Keys can repeat faster than the page draws, so each step builds on the address, which changes at once.
  const shown = useRef();
  shown.current = version;
  const go = (wanted) => amend({ version: Math.min(last, Math.max(first, wanted)) });
  useEffect(() => {
    function onKey(event) {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (!step || event.altKey || event.metaKey || event.target.matches("textarea, input:not([type=range])"))
        return;
      event.preventDefault();
      const asked = Number(current().params.version);
      go(
        (Number.isInteger(asked) ? Math.min(last, Math.max(first, asked)) : shown.current) +
          step * (event.shiftKey ? 100 : 1),
      );
    }
    addEventListener("keydown", onKey);
    return () => removeEventListener("keydown", onKey);
  }, [first, last]);

  const marks = [
    ...agent.checkpoints.slice(-MARKS_MAX).map((each) => [each.version, "good", `Checkpoint ${each.name}`]),
    ...agent.branches.map((each) => [each.first_version, "warn", "A branch leaves"]),
    ...alerts.map((each) => [each.version, "bad", each.rule, alertLink(each)]),
  ].filter(([at]) => first <= at && at <= last);
  const tools = html`
    <span class="faint hint">← → to step, with Shift by 100</span>
    <button aria-label="Previous version" disabled=${version <= first} onClick=${() => go(version - 1)}>‹</button>
    <input type="number" aria-label="Version" min=${first} max=${last} value=${version} onChange=${(event) => go(parseInt(event.target.value, 10) || 0)} />
    <button aria-label="Next version" disabled=${version >= last} onClick=${() => go(version + 1)}>›</button>
    <button disabled=${following} onClick=${() => amend({ version: null })}>${following ? "Following" : "Follow"} the latest, ${number(last)}</button>`;
  return html`<${Card} title="Timeline" tools=${tools}>
    <div class="scrubber">
      <div class="marks">${marks.map(
        ([at, tone, name, href]) => html`
        <a class=${tone} title=${`${name} at version ${at}`} href=${href ?? changed({ version: at })} style=${{ left: `${(100 * (at - first)) / (last - first || 1)}%` }} />`,
      )}
      </div>
      <input type="range" aria-label="Scrub through versions" min=${first} max=${last} value=${version} onInput=${(event) => go(Number(event.target.value))} />
    </div>
  <//>`;
}

export function Records({ from, version }) {
  return html`<${Card} title="Records">
    <${Loaded} from=${from}>${({ records }) => html`<div class="records">
      ${records
        .filter((record) => Math.abs(record.version - version) <= 9)
        .map(
          (record) => html`
        <a href=${changed({ version: record.version })} aria-current=${record.version === version ? "true" : null}>
          <span class="faint">${record.version}</span>
          <span class=${record.problem ? "bad" : ""}>${cut([record.kind !== "mutate" && `[${record.kind}]`, record.intent].filter(Boolean).join(" ")) || "mutate"}</span>
        </a>`,
        )}
    </div>`}<//>
  <//>`;
}
