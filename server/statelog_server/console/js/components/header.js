import { html } from "../lib/preact.js";
import { link } from "../lib/route.js";
import { keepToken, token } from "../lib/token.js";
import { Badge, Tabs } from "./basics.js";

export function Header({ tabs, status, caller }) {
  return html`
    <header class="top">
      <a class="brand" href=${link("/")}>
        <img src="console/icon.svg" width="24" height="24" alt="" />statelog
      </a>
      <${Tabs} label="Pages" tabs=${tabs} />
      <${Health} ...${status} />
      ${caller && !caller.open && html`<${Caller} caller=${caller} />`}
      ${token() && html`<button type="button" onClick=${() => keepToken(null)}>Sign out</button>`}
      <button type="button" aria-label="Switch between light and dark" onClick=${switchTheme}>◐</button>
    </header>
  `;
}

function Health({ data, error }) {
  if (error) return html`<${Badge} tone="bad" title=${error.message}>● No connection<//>`;
  if (!data) return null;
  const [tone, text] = data.problems.length ? ["warn", "Not ready"] : ["good", "Live"];
  return html`<${Badge} tone=${tone}>● ${text}<span class="hint">, ${data.mode}</span><//>`;
}

function Caller({ caller: { name, roles, types, tags } }) {
  const limits = [...types, ...Object.entries(tags).map(([tag, values]) => `${tag}=${values.join("|")}`)];
  const team = limits.length ? `, only ${limits.join(", ")}` : "";
  return html`<span class="faint caller" title="${name} (${roles.join(", ")}${team})">${name}${team}</span>`;
}

function switchTheme() {
  const root = document.documentElement.dataset;
  const dark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.theme = dark ? "light" : "dark";
  localStorage.setItem("theme", root.theme);
}
