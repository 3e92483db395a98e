// The views of one agent. Each gets `agent` (the answer of v1/agent), `version` and `params`.

import { html, useEffect } from "../../lib/preact.js";
import { amend } from "../../lib/route.js";
import { ConversationView } from "../conversation/view.js";
import { StateView } from "./state-view.js";

const CONVERSATION = { name: "conversation", label: "Conversation", View: ConversationView };
const STATE = { name: "state", label: "State", View: KeptStateView };

export function tabsOf(agent) {
  if (agent.has_messages) return [CONVERSATION, STATE];
  return agent.has_calls ? [STATE, CONVERSATION] : [STATE];
}

// The first tab is the default, but a link to a field, a difference or an alert opens the state.
export function chosenTab(tabs, params) {
  const aboutState = ["path", "from", "alert", "writer"].some((name) => name in params);
  const name = params.tab ?? (aboutState && "state");
  return tabs.find((tab) => tab.name === name) ?? tabs[0];
}

// Whoever came by such a link stays with the state when they close the field or the difference.
function KeptStateView(props) {
  const isUnnamed = props.agent.has_messages && !props.params.tab;
  useEffect(() => {
    if (isUnnamed) amend({ tab: "state" });
  }, [isUnnamed]);
  return html`<${StateView} ...${props} />`;
}
