import { Directives } from "../../components/directives.js";
import { html } from "../../lib/preact.js";
import { link } from "../../lib/route.js";

export function DirectivesPage({ params }) {
  return html`<div class="row"><h1 class="grow">Directives</h1>${params.id && html`<a href=${link("/directives")}>All that stand</a>`}</div>
    <${Directives} id=${params.id} />`;
}
