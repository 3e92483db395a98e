// The alerts that fit the filters, as one group for each rule.

import { AlertCounts, Severity } from "../../components/alert.js";
import { Acknowledge, Silence } from "../../components/alert-dialogs.js";
import { Ago } from "../../components/basics.js";
import { Operate } from "../../components/confirm.js";
import { Filter, RANGES, SearchFilter, TypeFilter } from "../../components/filters.js";
import { Loaded } from "../../components/loaded.js";
import { counted, cut, cutMiddle, number } from "../../lib/format.js";
import { html, useState } from "../../lib/preact.js";
import { amend, link } from "../../lib/route.js";
import { useApi } from "../../lib/use-api.js";
import { AlertRows } from "./rows.js";

// The first groups begin open if they have few alerts.
const OPEN_GROUPS_MAX = 4;
const OPEN_ALERTS_MAX = 5;
const FILTERS = ["status", "handled", "severity", "type", "range", "search", "rule"];
const STATUSES = [
  ["", "Firing"],
  ["pending", "Pending"],
  ["resolved", "Resolved"],
  ["all", "Any status"],
];
const HANDLED = [
  ["", "Handled or not"],
  ["no", "Not handled"],
  ["yes", "Acknowledged or silenced"],
];
const TIMES = [["", "At any time"], ...RANGES.map((name) => [name, `Open in the last ${name}`])];

// The address's filters, as the alerts' routes take them.
function choiceOf({ status = "firing", handled, severity, type, range, search, rule }) {
  return {
    status: status === "all" ? undefined : status,
    handled: { yes: true, no: false }[handled],
    open_since: range && `${range} ago`,
    severity,
    type,
    search,
    rule,
  };
}

export function Groups({ params, rules, ask, round }) {
  const choice = choiceOf(params);
  const found = useApi("v1/alerts/groups", choice, { every: 3, settleMs: 150, watch: round });
  const isFiltered = FILTERS.some((name) => params[name]);
  // The counts are those of other filters until the answer has come.
  const obstacle = found.stale && "The list is loading.";

  const list = ({ groups, total, counts, as_of }) => {
    if (!groups.length)
      return html`<p class="card faint">${isFiltered ? "No alert fits." : "Nothing is firing."}</p>`;
    const shared = { params, choice, as_of, obstacle, ask, round };
    return html`<div class="stack">
      <div class="row" role="group" aria-label="All that fit">
        <strong>${counted(counts.alerts, "alert")} from ${counted(total, "rule")}</strong>
        <${AlertCounts} counts=${counts} />
        ${total > 1 && html`<${ForAll} ...${shared} groups=${groups} counts=${counts} />`}
      </div>
      ${groups.map((group, at) => html`<${Group} key=${group.rule} group=${group} at=${at} ...${shared} />`)}
      ${total > groups.length && html`<p class="faint">And ${counted(total - groups.length, "more rule")}.</p>`}
    </div>`;
  };
  return html`
    <${Filters} params=${params} rules=${rules.data?.rules ?? []} groups=${found.data?.groups ?? []}>
      ${isFiltered && html`<a href=${link("/alerts")}>Clear the filters</a>`}
    <//>
    <${Loaded} from=${found}>${list}<//>
  `;
}

function Filters({ params, rules, groups, children }) {
  const options = (any, names) => [
    ["", any],
    ...[...new Set(names)]
      .filter(Boolean)
      .sort()
      .map((name) => [name, cutMiddle(name, 50)]),
  ];
  const severities = [...rules, ...groups].map((each) => each.severity);
  const names = [...rules.map((rule) => rule.alert), ...groups.map((group) => group.rule)];
  const filter = (label, name, choices) =>
    html`<${Filter} label=${label} name=${name} value=${params[name]} options=${choices} />`;
  return html`<div class="row filters">
    <${SearchFilter} label="Search alerts" placeholder="Agent, summary or tag=value" value=${params.search} />
    ${filter("Status", "status", STATUSES)}
    ${filter("Handled", "handled", HANDLED)}
    ${filter("Severity", "severity", options("Any severity", severities))}
    ${filter("Rule", "rule", options("All rules", names))}
    <${TypeFilter} value=${params.type} />
    ${filter("Time range", "range", TIMES)}
    ${children}
  </div>`;
}

// The buttons for every alert of these groups that fits, on whichever page it is.
function ForAll({ groups, counts, choice, as_of, obstacle, ask }) {
  const count = counts.alerts - counts.acknowledged;
  const acknowledge = () => ask(Acknowledge, { matching: { ...choice, as_of }, count });
  const withdraw = () =>
    ask(Acknowledge, { matching: { ...choice, as_of }, count: counts.acknowledged, withdraw: true });
  return html`<span class="small-buttons">
    <${Operate} obstacle=${obstacle} onClick=${count ? acknowledge : withdraw}>
      ${count ? `Acknowledge ${count > 1 ? "all " : ""}${number(count)}` : "Withdraw all"}
    <//>
    ${" "}<${Operate} obstacle=${obstacle} onClick=${() => ask(Silence, silenceFor(groups, choice))}>Silence all<//>
  </span>`;
}

// A silence knows rules, agents, types and tags, so other filters cannot narrow it.
function silenceFor(groups, { type, search = "", severity }) {
  const [, name, value] = search.trim().match(/^([^\s=]+)=(\S+)$/) ?? [];
  const tags = name ? { [name]: value } : {};
  const lost = [search.trim() && !name && "the search", severity && "a severity"].filter(Boolean);
  const warning = `A silence cannot go by ${lost.join(" or ")}, so it may cover more alerts than are listed.`;
  return { scopes: groups.map(({ rule }) => ({ rule, type, tags })), warning: lost.length > 0 && warning };
}

function Group({ group, at, params, choice: wider, ...shared }) {
  const { rule } = group;
  const choice = { ...wider, rule };
  // Decided once, so that a group does not close under its reader as it grows.
  const [beginsOpen] = useState(at < OPEN_GROUPS_MAX && group.alerts <= OPEN_ALERTS_MAX);
  const said = params[`open.${rule}`];
  const isOpen = said ? said === "yes" : beginsOpen || params.rule === rule;
  const whom = [group.agents && counted(group.agents, "agent"), cut(group.types.join(", "), 80)]
    .filter(Boolean)
    .join(": ");
  return html`
    <section class="card alert-group" aria-label=${rule}>
      <div class="row">
        <h2>
          <button type="button" class="plain" aria-expanded=${String(isOpen)}
            onClick=${() => amend({ [`open.${rule}`]: isOpen ? "no" : "yes" })}>${rule}</button>
        </h2>
        <${Severity} name=${group.severity} /><${AlertCounts} counts=${group} />
        <span class="faint">${whom && `${whom} · `}latest <${Ago} time=${group.latest} /></span>
        ${!(isOpen && group.alerts === 1) && html`<${ForAll} ...${shared} groups=${[group]} counts=${group} choice=${choice} />`}
      </div>
      ${
        isOpen
          ? html`<${AlertRows} choice=${choice} params=${params} ask=${shared.ask} round=${shared.round} />`
          : html`<div class="faint latest">${cut(group.summary, 300)}</div>`
      }
    </section>
  `;
}
