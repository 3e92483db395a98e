// The views of one agent. Each gets `agent` (the answer of v1/agent), `version` and `params`.
// A view is offered if it `suits` the agent.

import { StateView } from "./state-view.js";

const TABS = [{ name: "state", label: "State", View: StateView, suits: () => true }];

export const tabsOf = (agent) => TABS.filter((tab) => tab.suits(agent));

// The first tab is the default, but a link to a field, a difference or an alert opens the state.
export function chosenTab(tabs, params) {
  const aboutState = ["path", "from", "alert", "writer"].some((name) => name in params);
  const name = params.tab ?? (aboutState && "state");
  return tabs.find((tab) => tab.name === name) ?? tabs[0];
}
