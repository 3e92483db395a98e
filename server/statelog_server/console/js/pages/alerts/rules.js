// The rules in force, each with its text and with how many of its alerts fire.

import { Severity } from "../../components/alert.js";
import { Ago, Badge, Card, Notice } from "../../components/basics.js";
import { Loaded } from "../../components/loaded.js";
import { number } from "../../lib/format.js";
import { html } from "../../lib/preact.js";
import { link } from "../../lib/route.js";
import { useApi } from "../../lib/use-api.js";

export function Rules({ rules }) {
  const groups = useApi("v1/alerts/groups", { status: "firing" }, { every: 5 }).data?.groups ?? [];
  const firing = new Map(groups.map((group) => [group.rule, group.firing]));
  const entry = (rule) => html`<${Rule} key=${rule.alert} rule=${rule} firing=${firing.get(rule.alert)} />`;

  const list = ({ rules: all, file, loaded, separate_workers: areApart }) => {
    const own = all.filter((rule) => !rule.built_in);
    const source = file && html`<span class="faint">From ${file}, read <${Ago} time=${loaded} /></span>`;
    const none = file ? "There are none to show." : "The server has no rules file. Give it one with --rules.";
    return html`<div class="stack">
      ${areApart && html`<${Notice}>These are the server's rules. Each worker reads a rules file of its own.<//>`}
      <${Card} title="Your rules" tools=${source}>
        ${own.length ? own.map(entry) : html`<p class="faint">${none}</p>`}
      <//>
      <${Card} title="Built-in rules">${all.filter((rule) => rule.built_in).map(entry)}<//>
    </div>`;
  };
  return html`<${Loaded} from=${rules}>${list}<//>`;
}

function Rule({ rule, firing }) {
  const alerts = link("/alerts", { rule: rule.alert, status: firing ? null : "all" });
  return html`<div class="entry rule">
    <div class="row">
      <strong>${rule.alert}</strong><span class="faint">${rule.kind}</span>
      <${Severity} name=${rule.severity} />
      ${rule.action && html`<${Badge} tone="accent">${rule.action}<//>`}
      <span class="grow" />
      <a href=${alerts}>${firing ? html`<${Badge} tone="bad">${number(firing)} firing<//>` : "Past alerts"}</a>
    </div>
    ${
      rule.definition &&
      html`<details open=${!rule.built_in}><summary class="faint">Definition</summary><pre>${rule.definition}</pre></details>`
    }
  </div>`;
}
