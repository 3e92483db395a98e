import { AlertNotice, RulesMistake } from "../../components/alert.js";
import { PageHeading, Tabs } from "../../components/basics.js";
import { useConfirmations, WhyOff } from "../../components/confirm.js";
import { number } from "../../lib/format.js";
import { html } from "../../lib/preact.js";
import { changed } from "../../lib/route.js";
import { useApi } from "../../lib/use-api.js";
import { Groups } from "./groups.js";
import { Rules } from "./rules.js";
import { Silences } from "./silences.js";

export function AlertsPage({ params }) {
  const { ask, shown, round } = useConfirmations();
  const rules = useApi("v1/rules", {}, { every: 5 });
  const silences = useApi("v1/silences", {}, { every: 5, watch: round });
  const linked = useApi(params.id && "v1/alerts", { id: params.id }, { every: 5, watch: round });
  const views = [
    { name: null, label: "Alerts", View: Groups },
    { name: "silences", label: "Silences", View: Silences, count: silences.data?.silences.length },
    { name: "rules", label: "Rules", View: Rules },
  ];
  const view = views.find((each) => each.name === params.tab) ?? views[0];
  const tabs = views.map((each) => ({
    label: each.count ? `${each.label} (${number(each.count)})` : each.label,
    href: changed({ tab: each.name }),
    current: each === view,
  }));
  return html`
    <${PageHeading} title="Alerts"><${Tabs} label="Views" tabs=${tabs} /><//>
    <${RulesMistake} rules=${rules.data} />
    <${AlertNotice} from=${linked} />
    <${WhyOff} to="acknowledge or silence" />
    <${view.View} ...${{ params, rules, silences, ask, round }} />
    ${shown}
  `;
}
