import { Card } from "../../components/basics.js";
import { html } from "../../lib/preact.js";
import { useSession } from "../../lib/session.js";

export function Welcome() {
  const url = (location.origin + location.pathname).replace(/\/$/, "");
  const guarded = !useSession().open;
  const python = `import statelog

with statelog.Log("${url}"${guarded ? ', token="WRITE_TOKEN"' : ""}) as log:
    agent = log.agent("first", type="demo", initial={"risk": 0.1})
    with agent.mutate("scored") as state:
        state["risk"] = 0.9`;
  const curl = `curl ${url}/v1/mutations ${guarded ? "-H 'Authorization: Bearer WRITE_TOKEN' " : ""}\\
  --json '{"agent": "first", "state": {"risk": 0.1}}'`;
  return html`<div class="narrow"><${Card} title="No agent has written yet">
    <p class="faint">Send a first mutation, and this page will show it.</p>
    ${guarded && html`<p>This server needs a token that may write, in place of WRITE_TOKEN. An admin makes one with <code>statelog token create agents --role write</code>.</p>`}
    <p>From Python:</p><pre>${python}</pre>
    <p>From any language:</p><pre>${curl}</pre>
    <p>From runs that you already have:</p><pre>statelog import runs/ --url ${url}${guarded && " --token WRITE_TOKEN"}</pre>
  <//></div>`;
}
