// A page of one rule's alerts, from which some can be chosen.

import {
  Acknowledgement,
  AlertButtons,
  AlertStatus,
  alertLink,
  Handled,
  Outcome,
  wideSubject,
} from "../../components/alert.js";
import { Acknowledge, Silence, scopeOf } from "../../components/alert-dialogs.js";
import { Ago } from "../../components/basics.js";
import { Operate } from "../../components/confirm.js";
import { pageOf } from "../../components/filters.js";
import { Loaded } from "../../components/loaded.js";
import { SteadyTable } from "../../components/steady-table.js";
import { Pager } from "../../components/table.js";
import { cut, number } from "../../lib/format.js";
import { distinctLabels } from "../../lib/labels.js";
import { html, useEffect, useState } from "../../lib/preact.js";
import { amend } from "../../lib/route.js";
import { useSession } from "../../lib/session.js";
import { useApi } from "../../lib/use-api.js";

const PAGE = 20;

export function AlertRows({ choice, params, ask, round }) {
  const pageName = `page.${choice.rule}`;
  const page = pageOf(params[pageName]);
  const filters = JSON.stringify(choice);
  const wanted = { ...choice, limit: PAGE, offset: page * PAGE };
  const found = useApi("v1/alerts", wanted, { every: 3, settleMs: 150, watch: round });
  const { mayOperate } = useSession();
  // The chosen alerts by id. They stay chosen from page to page.
  const [chosen, setChosen] = useState(new Map());
  const forget = () => setChosen(new Map());
  useEffect(forget, [filters]);

  function choose(alerts, isChosen) {
    const next = new Map(chosen);
    for (const alert of alerts) isChosen ? next.set(alert.id, alert) : next.delete(alert.id);
    setChosen(next);
  }

  const list = ({ alerts, total }) => {
    const labels = distinctLabels(
      alerts.map((alert) => alert.agent_id),
      44,
    );
    const subject = (alert) =>
      alert.agent_id
        ? `${labels.get(alert.agent_id) ?? alert.agent_id} v${alert.version}`
        : wideSubject(alert);
    const box = (alert) => html`<input type="checkbox" aria-label="Choose ${subject(alert)}"
      checked=${chosen.has(alert.id)} onChange=${({ target }) => choose([alert], target.checked)} />`;
    const columns = [
      mayOperate && ["", box, "choice"],
      [
        "Agent",
        (alert) => html`<a href=${alertLink(alert)} title=${alert.agent_id}>${subject(alert)}</a>`,
        "subject",
      ],
      ["Status", (alert) => html`<${Marks} alert=${alert} />`],
      ["Summary", (alert) => html`<${Summary} alert=${alert} />`, "wide"],
      ["Began", (alert) => html`<${Ago} time=${alert.started} />`, "number"],
      ["", (alert) => html`<${AlertButtons} alert=${alert} ask=${ask} />`, "buttons"],
    ];
    return html`
      <${SteadyTable} key=${[filters, page, round].join()} columns=${columns.filter(Boolean)} rows=${alerts}
        rowKey=${(alert) => alert.id} empty="No alert is on this page." />
      ${
        mayOperate &&
        (alerts.length > 1 || chosen.size > 0) &&
        html`<${Chosen} alerts=${[...chosen.values()]} ask=${ask} onPage=${() => choose(alerts, true)} onForget=${forget} />`
      }
      <${Pager} page=${page} size=${PAGE} total=${total} onPage=${(next) => amend({ [pageName]: next || null })} />
    `;
  };
  return html`<${Loaded} from=${found}>${list}<//>`;
}

function Marks({ alert }) {
  return html`<${AlertStatus} alert=${alert} /> <${Outcome} alert=${alert} /> <${Handled} alert=${alert} />`;
}

function Summary({ alert }) {
  // A badge says all there is to say of an action that was taken.
  const whyNot = !alert.directive && alert.outcome !== "denied" && alert.outcome_note;
  return html`
    ${cut(alert.summary, 400)}
    ${whyNot && html`<div class="faint">${whyNot}</div>`}
    <${Acknowledgement} alert=${alert} />
  `;
}

function Chosen({ alerts, ask, onPage, onForget }) {
  const acknowledge = () => ask(Acknowledge, { ids: alerts.map((alert) => alert.id) }, onForget);
  const silence = () => ask(Silence, { scopes: alerts.map(scopeOf) }, onForget);
  return html`<div class="row entry chosen-alerts">
    <button type="button" class="plain accent" onClick=${onPage}>Choose this page</button>
    ${
      alerts.length > 0 &&
      html`
        <button type="button" class="plain accent" onClick=${onForget}>Choose none</button>
        <span class="small-buttons">
          <${Operate} onClick=${acknowledge}>Acknowledge ${number(alerts.length)} chosen<//>
          ${" "}<${Operate} onClick=${silence}>Silence ${number(alerts.length)} chosen<//>
        </span>
      `
    }
  </div>`;
}
