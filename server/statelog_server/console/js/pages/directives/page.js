import { PageHeading, Tabs } from "../../components/basics.js";
import { Operate, useConfirmations, WhyOff } from "../../components/confirm.js";
import { NewOrder } from "../../components/order.js";
import { html } from "../../lib/preact.js";
import { link } from "../../lib/route.js";
import { HeldAgents, PastOrders, StandingOrders } from "./lists.js";
import { OneDirective } from "./one.js";

const VIEWS = [
  { name: null, label: "Standing", View: StandingOrders },
  { name: "agents", label: "Held agents", View: HeldAgents },
  { name: "past", label: "Past", View: PastOrders },
];

export function DirectivesPage({ params }) {
  const { ask, shown, round } = useConfirmations();
  const view = params.id ? { View: OneDirective } : (VIEWS.find((it) => it.name === params.tab) ?? VIEWS[0]);
  const tabs = VIEWS.map((each) => ({
    label: each.label,
    href: link("/directives", { tab: each.name, search: params.search }),
    current: each === view,
  }));
  return html`
    <${PageHeading} title="Directives">
      <${Tabs} label="Views" tabs=${tabs} />
      <${Operate} onClick=${() => ask(NewOrder)}>Give an order<//>
    <//>
    <${WhyOff} to="pause, stop or release" />
    <${view.View} params=${params} ask=${ask} round=${round} />
    ${shown}
  `;
}
