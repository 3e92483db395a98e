import { Card } from "../../components/basics.js";
import { Chart, SERIES_MAX } from "../../components/chart.js";
import { Loaded } from "../../components/loaded.js";
import { distinctLabels } from "../../lib/labels.js";
import { html, useMemo } from "../../lib/preact.js";
import { changed, go } from "../../lib/route.js";

// Records of the last moments are still on their way, so a step that ends in them reads too low. It is
// left out, unless so much of it has passed that they hardly count.
const ON_THEIR_WAY_SECONDS = 2;
const ENOUGH_SECONDS = 20;

// `from` is what useApi() returned for v1/fleet/rate. `isLive` says that the range ends now.
export function Rate({ from, isLive }) {
  return html`<${Card} title="Mutations a second, by type" tools=${html`<span class="faint hint">Drag to zoom</span>`}>
    <${Loaded} from=${from}>${(data) => html`<${RateChart} data=${data} isLive=${isLive} />`}<//>
  <//>`;
}

function RateChart({ data, isLive }) {
  const { names, columns } = useMemo(() => rateSeries(data, isLive), [data]);
  const zoom = (...edges) => {
    const [since, until] = edges.map((edge) => new Date(edge * 1000).toISOString());
    go(changed({ since, until }));
  };
  if (!names.length) return html`<p class="faint">No mutation in this range. Choose a longer one.</p>`;
  if (!columns[0].length) return html`<p class="faint">This range is too short for a rate.</p>`;
  return html`<${Chart} names=${names} data=${columns} height=${190} onRange=${zoom} />`;
}

// The starts of the steps that have a rate worth showing, in seconds.
function stepsOf({ since, until, step_seconds: step }, isLive) {
  const [first, last] = [since, until].map((time) => Date.parse(time) / 1000);
  const start = Math.floor(first / step) * step;
  const all = Array.from({ length: Math.floor((last - start) / step) + 1 }, (_, at) => start + at * step);
  return all.filter((time) => {
    const seconds = Math.min(time + step, last) - Math.max(time, first);
    const isFilling = isLive && time + step > last - ON_THEIR_WAY_SECONDS;
    return seconds >= (isFilling ? ENOUGH_SECONDS : 1);
  });
}

// The busiest types each get a line, and the rest share one.
export function rateSeries(data, isLive) {
  const times = stepsOf(data, isLive);
  const totals = new Map();
  for (const row of data.rows) totals.set(row.agent_type, (totals.get(row.agent_type) ?? 0) + row.mutations);
  const busiest = [...totals.keys()]
    .sort((one, other) => totals.get(other) - totals.get(one))
    .slice(0, SERIES_MAX - 1)
    .sort();
  const names = [...distinctLabels(busiest, 30).values()].map((label) => label || "no type");
  if (totals.size > busiest.length) names.push("others");
  const values = names.map(() => times.map(() => 0));
  for (const row of data.rows) {
    const at = (Date.parse(row.time) / 1000 - times[0]) / data.step_seconds;
    if (at in times) values.at(busiest.indexOf(row.agent_type))[at] += row.per_second;
  }
  return { names, columns: [times, ...values] };
}
