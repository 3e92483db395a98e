// Every page, by its address. Those with `inMenu` are in the navigation, in this order.
// A page gets `params`, from the address, and `status`, the latest answer of v1/status.

import { AgentPage } from "./agent/page.js";
import { AlertsPage } from "./alerts/page.js";
import { ComparePage } from "./compare/page.js";
import { DirectivesPage } from "./directives/page.js";
import { FleetPage } from "./fleet/page.js";
import { GraphPage } from "./graph/page.js";
import { ReferencePage } from "./reference/page.js";
import { SearchPage } from "./search/page.js";
import { SqlPage } from "./sql/page.js";

export const PAGES = [
  { path: "/", title: "Fleet", Page: FleetPage, inMenu: true },
  { path: "/alerts", title: "Alerts", Page: AlertsPage, inMenu: true },
  { path: "/search", title: "Search", Page: SearchPage, inMenu: true },
  { path: "/directives", title: "Directives", Page: DirectivesPage, inMenu: true },
  { path: "/graph", title: "Graph", Page: GraphPage, inMenu: true },
  { path: "/sql", title: "SQL", Page: SqlPage, inMenu: true },
  { path: "/api", title: "API", Page: ReferencePage, inMenu: true },
  { path: "/compare", title: "Compare", Page: ComparePage },
  { path: "/agent", title: "Agent", Page: AgentPage },
];
