// A number by version. A click goes to the version that set a value, and a drag zooms in.

import { Chart } from "../../components/chart.js";
import { Loaded } from "../../components/loaded.js";
import { number } from "../../lib/format.js";
import { html, useMemo } from "../../lib/preact.js";
import { changed, go } from "../../lib/route.js";
import { useApi } from "../../lib/use-api.js";
import { SCAN_OPTIONS } from "./blame.js";
import { fieldAt, mayShift } from "./places.js";

const BUCKETS = 300;
// The server checks each record that it plots, so a plot reaches one or two such blocks to each side.
const BLOCK_VERSIONS = 25_000;

// `zoom` is "FIRST-LAST", from the address.
export function Plot({ agent, line, path, version, zoom }) {
  const block = Math.floor(version / BLOCK_VERSIONS);
  const zoomed = zoom
    ?.match(/^(\d+)-(\d+)$/)
    ?.slice(1)
    .map(Number);
  const [first, last] = zoomed ?? [Math.max(0, block - 1), block + 2].map((edge) => edge * BLOCK_VERSIONS);
  const found = useApi(
    "v1/series",
    { ...line, path, first, last, points: BUCKETS, version: mayShift(path) ? version : null },
    { ...SCAN_OPTIONS, follow: Math.min(last, agent.version) },
  );
  const [points, data] = useMemo(() => (found.data ? drawn(found.data) : []), [found.data]);
  const onPoint = (at) => go(changed(fieldAt(points[at] ?? points.at(-1))));
  const onRange = (from, to) => go(changed({ plot: `${Math.max(0, Math.floor(from))}-${Math.ceil(to)}` }));
  const isPart = first > agent.first_version || last < agent.version;
  const content = (series) => html`
    ${data[0].length > 1 && html`<${Chart} byVersion names=${["Value"]} data=${data} marked=${version} height=${160} ...${{ onPoint, onRange }} />`}
    <p class="faint">
      ${isPart ? "Only versions" : "Versions"} ${number(series.first)} to ${number(series.last)}.${" "}
      ${zoomed ? html`<a href=${changed({ plot: null })}>Reset the zoom</a>` : data[0].length > 1 && "Click a point to go there, or drag to zoom."}
      ${" "}${isPart && !zoomed && html`<a href=${changed({ plot: `0-${agent.version}` })}>Plot all</a>`}
    </p>
  `;
  return html`<div class="plot"><${Loaded} from=${found}>${content}<//></div>`;
}

// Each bucket's lowest, highest and last value at their own versions, and those as uPlot's data.
function drawn({ points: buckets, last }) {
  const all = buckets.flatMap(({ min, max, min_at, max_at, version, path, value }) => [
    ...(min_at
      ? [
          { ...min_at, value: min },
          { ...max_at, value: max },
        ]
      : []),
    { version, path, value },
  ]);
  const points = [...new Map(all.map((point) => [point.version, point])).values()];
  points.sort((one, other) => one.version - other.version);
  // The last value holds to the end of the range.
  const line = points.at(-1)?.version < last ? [...points, { ...points.at(-1), version: last }] : points;
  return [points, [line.map((point) => point.version), line.map((point) => point.value)]];
}
