import { html, useEffect, useRef } from "../lib/preact.js";

const COLORS = ["#4c6ef5", "#12b886", "#f59f00", "#e64980", "#15aabf", "#9c5cf5", "#82c91e", "#868e96"];
const GREY = "#868e96";
// The label of a tick, by the least seconds between ticks.
const TICKS = [
  [86400, "{YYYY}-{MM}-{DD}"],
  [3600, "{MM}-{DD} {HH}:{mm}"],
  [60, "{HH}:{mm}"],
  [1, "{HH}:{mm}:{ss}"],
  [0, ":{ss}.{fff}"],
].map(([seconds, label]) => [seconds, label, null, null, null, null, null, null, 0]);
export const SERIES_MAX = COLORS.length;

// `data` is uPlot's: the times in seconds, and then the values for each name.
export function Chart({ names, data, height, stepped, onRange, onPoint }) {
  const holder = useRef();
  const live = useRef({});
  Object.assign(live.current, { data, onRange, onPoint });

  useEffect(() => {
    const axis = { stroke: GREY, grid: { stroke: `${GREY}25`, width: 1 }, ticks: { show: false } };
    const series = names.map((label, at) => ({
      label,
      stroke: COLORS[at],
      fill: stepped ? undefined : `${COLORS[at]}1a`,
      width: 2,
      paths: stepped ? uPlot.paths.stepped({ align: 1 }) : undefined,
      points: { show: stepped && data[0].length < 40 },
    }));
    const options = {
      width: holder.current.clientWidth,
      height,
      tzDate: (seconds) => uPlot.tzDate(new Date(seconds * 1000), "Etc/UTC"),
      series: [{ label: "UTC", value: "{YYYY}-{MM}-{DD} {HH}:{mm}:{ss}" }, ...series],
      axes: [{ ...axis, space: 90, size: 30, values: TICKS }, axis],
      scales: stepped ? {} : { y: { range: (_, __, most) => [0, most * 1.1 || 1] } },
      cursor: { y: false, drag: { x: Boolean(onRange), setScale: false } },
      hooks: {
        setSelect: [
          ({ select: { left, width }, posToVal }) =>
            width > 4 && live.current.onRange(posToVal(left, "x"), posToVal(left + width, "x")),
        ],
      },
    };
    const plot = new uPlot(options, live.current.data, holder.current);
    live.current.plot = plot;
    plot.over.addEventListener(
      "click",
      () => plot.cursor.idx !== null && live.current.onPoint?.(plot.cursor.idx),
    );
    const watcher = new ResizeObserver(([entry]) => plot.setSize({ width: entry.contentRect.width, height }));
    watcher.observe(holder.current);
    return () => {
      watcher.disconnect();
      plot.destroy();
    };
  }, [JSON.stringify(names)]);

  useEffect(() => live.current.plot.setData(data), [data]);
  return html`<div ref=${holder} style="overflow: hidden" />`;
}
