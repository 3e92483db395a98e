import { html, render, useEffect, useErrorBoundary, useState } from "../vendor/preact-htm.js";
import { Agent } from "./agent.js";
import { useApi } from "./api.js";
import { DirectivesPage } from "./directives.js";
import { Fleet } from "./fleet.js";
import { Graph } from "./graph.js";
import { Reference } from "./reference.js";
import { current, link } from "./route.js";
import { Sql } from "./sql.js";
import { Badge, Card, Problem } from "./ui.js";

const PAGES = { "/": Fleet, "/agent": Agent, "/directives": DirectivesPage, "/graph": Graph, "/sql": Sql, "/api": Reference };
const TABS = { "/": "Fleet", "/directives": "Directives", "/graph": "Graph", "/sql": "SQL", "/api": "API" };

function App() {
  const [{ page, params }, setRoute] = useState(current);
  const [locked, setLocked] = useState(false);
  const [crash, recover] = useErrorBoundary((error) => console.error(error));
  const status = useApi(!locked && "v1/status", {}, { every: 3 });
  useEffect(() => {
    addEventListener("hashchange", () => (recover(), setRoute(current())));
    addEventListener("unauthorized", () => setLocked(true));
    setRoute(current());
  }, []);
  document.title = `${params.id ?? TABS[page] ?? "Not found"} · statelog`;

  let content = html`<${Problem} error=${{ message: "There is no such page." }} />`;
  if (locked) content = html`<${SignIn} />`;
  else if (crash) content = html`<${Problem} error=${{ message: `This page could not be drawn: ${crash.message}` }} />`;
  else if (Object.hasOwn(PAGES, page)) content = html`<${PAGES[page]} key=${page + params.id} params=${params} status=${status.data} />`;
  return html`
    <header class="top">
      <a class="brand" href=${link("/")}><img src="console/icon.svg" width="24" height="24" alt="" />statelog</a>
      <nav>${Object.entries(TABS).map(([path, name]) => html`<a href=${link(path)} aria-current=${path === page ? "page" : null}>${name}</a>`)}</nav>
      ${!locked && html`<${Health} ...${status} />`}
      <button aria-label="Switch between light and dark" onClick=${switchTheme}>◐</button>
    </header>
    <main>${status.data?.problems.map((message) => html`<${Problem} error=${{ message }} />`)}${content}</main>
  `;
}

function Health({ data, error }) {
  if (error) return html`<${Badge} tone="bad" title=${error.message}>● No connection<//>`;
  if (!data) return null;
  return html`<${Badge} tone=${data.problems.length ? "warn" : "good"}>● ${data.problems.length ? "Not ready" : "Live"}, ${data.mode}<//>`;
}

function SignIn() {
  function submit(event) {
    event.preventDefault();
    sessionStorage.setItem("token", event.target.token.value.trim());
    location.reload();
  }
  return html`<div class="narrow"><${Card} title="This server needs a token">
    <p class="faint">${sessionStorage.getItem("token") && "That token was refused. "}Give one with the read or admin scope. It is kept until this tab closes.</p>
    <form class="row" onSubmit=${submit}>
      <input name="token" type="password" aria-label="Token" autocomplete="current-password" pattern="[ -~]+" required />
      <button class="primary">Open</button>
    </form>
  <//></div>`;
}

function switchTheme() {
  const root = document.documentElement.dataset;
  const dark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("theme", (root.theme = dark ? "light" : "dark"));
}

document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
render(html`<${App} />`, document.body);
