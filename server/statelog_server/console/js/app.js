// The frame around every page: who is signed in, whether the server is well, and which page is shown.

import { Notice, Problem } from "./components/basics.js";
import { Header } from "./components/header.js";
import { Loaded } from "./components/loaded.js";
import { age, classes } from "./lib/format.js";
import { html, render, useErrorBoundary, useLayoutEffect, useState } from "./lib/preact.js";
import { link, useRoute } from "./lib/route.js";
import { keepScroll } from "./lib/scroll.js";
import { mayRead, Session } from "./lib/session.js";
import { useApi } from "./lib/use-api.js";
import { PAGES } from "./pages/index.js";
import { SignIn } from "./pages/sign-in/page.js";

const HEARTBEAT = { every: 3, timeoutSeconds: 6 };

function App() {
  const { page: path, params } = useRoute();
  const refusal = useRefusal();
  const whoami = useApi("v1/whoami");
  const caller = refusal ? undefined : whoami.data;
  const admitted = caller && mayRead(caller);
  const status = useApi(admitted && "v1/status", {}, HEARTBEAT);
  const page = PAGES.find((each) => each.path === path);
  const tabs = PAGES.filter((each) => admitted && each.inMenu).map((each) => ({
    label: each.title,
    href: link(each.path),
    current: each === page,
  }));
  document.title = `${(path === "/agent" && params.id) || page?.title || "Not found"} · statelog`;

  let content = html`<${Loaded} from=${whoami} />`;
  if (admitted) {
    content = html`
      <${Session.Provider} value=${caller}>
        <${ServerNotices} status=${status} />
        <${Content} key=${path + params.id} page=${page} params=${params} status=${status.data} />
      <//>
    `;
  } else if (refusal || caller) {
    content = html`<${SignIn} refusal=${refusal} caller=${caller} />`;
  }
  return html`
    <${Header} tabs=${tabs} status=${status} caller=${caller} />
    <main class=${classes(status.error && "disconnected")}>${content}</main>
  `;
}

// The error of any request that the server has refused for its token.
function useRefusal() {
  const [refusal, setRefusal] = useState();
  useLayoutEffect(() => addEventListener("unauthorized", (event) => setRefusal(event.detail)), []);
  return refusal;
}

function ServerNotices({ status: { data, error, loadedAt } }) {
  if (!error) return data?.problems.map((problem) => html`<${Notice}>${problem}<//>`) ?? null;
  const since = loadedAt ? `What you see is at least ${age((Date.now() - loadedAt) / 1000)} old.` : "";
  return html`<div class="notice connection" role="alert">${error.message} ${since} Trying again.</div>`;
}

function Content({ page, params, status }) {
  const [crash, recover] = useErrorBoundary((error) => console.error(error));
  useLayoutEffect(() => {
    if (crash) recover();
  }, [params]);
  if (!page) return html`<${Problem} error=${{ message: "There is no such page." }} />`;
  if (crash)
    return html`<${Problem} error=${{ message: `This page could not be drawn: ${crash.message}` }} />`;
  return html`<${page.Page} params=${params} status=${status} />`;
}

document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
keepScroll();
render(html`<${App} />`, document.body);
