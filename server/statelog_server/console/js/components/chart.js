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
const WHOLE_STEPS = Array.from({ length: 16 }, (_, power) => [1, 2, 5].map((n) => n * 10 ** power)).flat();
const DRAG_PIXELS_MIN = 4;
const DIGIT_PIXELS = 7.5;
export const SERIES_MAX = COLORS.length;

// `data` is uPlot's: the times in seconds, and then the values for each name.
// A chart `byVersion` has versions in place of times, draws steps, and has a band at the version `marked`.
// onRange(from, to) is called after a drag, and onPoint(index) after a click, with the nearest point.
export function Chart({ names, data, height, byVersion, marked, onRange, onPoint }) {
  const holder = useRef();
  const live = useRef({});
  Object.assign(live.current, { data, marked, onRange, onPoint });

  useEffect(() => {
    const options = {
      width: holder.current.clientWidth,
      height,
      ...(byVersion ? overVersions(names) : overTime(names)),
      hooks: {
        setSelect: [onSelect],
        drawAxes: [(plot) => drawMark(plot, live.current.marked)],
      },
    };
    options.cursor = { ...options.cursor, y: false, drag: { x: Boolean(onRange), setScale: false } };
    const plot = new uPlot(options, live.current.data, holder.current);
    live.current.plot = plot;

    function onSelect({ select: { left, width }, posToVal }) {
      if (width <= DRAG_PIXELS_MIN) return;
      live.current.onRange(posToVal(left, "x"), posToVal(left + width, "x"));
      plot.setSelect({ width: 0, height: 0 }, false);
    }

    // uPlot keeps a click from us if the mouse has moved at all while it was down.
    let pressedAt;
    plot.over.addEventListener("pointerdown", (event) => {
      pressedAt = event.clientX;
    });
    plot.over.addEventListener("pointerup", ({ clientX, clientY, button }) => {
      if (button || !(Math.abs(clientX - pressedAt) <= DRAG_PIXELS_MIN)) return;
      const { left, top } = plot.over.getBoundingClientRect();
      const at = nearest(plot, clientX - left, clientY - top);
      if (at !== null) live.current.onPoint?.(at);
    });
    const watcher = new ResizeObserver(([entry]) => plot.setSize({ width: entry.contentRect.width, height }));
    watcher.observe(holder.current);
    return () => {
      watcher.disconnect();
      plot.destroy();
    };
  }, [JSON.stringify(names)]);

  useEffect(() => live.current.plot.setData(data), [data, marked]);
  return html`<div ref=${holder} style="overflow: hidden" />`;
}

const AXIS = { stroke: GREY, grid: { stroke: `${GREY}25`, width: 1 }, ticks: { show: false } };
const Y_AXIS = {
  ...AXIS,
  values: (_, ticks) => tickLabels(ticks),
  size: (_, labels) => 14 + DIGIT_PIXELS * Math.max(2, ...(labels ?? []).map((label) => label.length)),
};

function line(label, at, digits) {
  const value = (_, number) => number?.toLocaleString("en", { maximumSignificantDigits: digits }) ?? "–";
  return { label, stroke: COLORS[at], width: 2, value };
}

const overTime = (names) => ({
  tzDate: (seconds) => uPlot.tzDate(new Date(seconds * 1000), "Etc/UTC"),
  series: [
    { label: "UTC", value: "{YYYY}-{MM}-{DD} {HH}:{mm}:{ss}" },
    ...names.map((name, at) => ({ ...line(name, at, 4), fill: `${COLORS[at]}1a`, points: { show: false } })),
  ],
  axes: [{ ...AXIS, space: 90, size: 30, values: TICKS }, Y_AXIS],
  scales: { y: { range: (_, __, most) => [0, most * 1.1 || 1] } },
});

const overVersions = (names) => ({
  series: [
    { label: "Version" },
    ...names.map((name, at) => ({ ...line(name, at, 15), paths: uPlot.paths.stepped({ align: 1 }) })),
  ],
  axes: [{ ...AXIS, space: 70, size: 30, incrs: WHOLE_STEPS }, Y_AXIS],
  scales: { x: { time: false } },
  padding: [10, 24, 0, 0],
  // The legend shows the point that a click would choose.
  cursor: { dataIdx: (plot) => nearest(plot, plot.cursor.left, plot.cursor.top) },
});

// The fewest digits that spell each tick, with K, M and B for round thousands and an exponent for extremes.
function tickLabels(ticks) {
  const largest = Math.max(...ticks.map(Math.abs));
  const step = Math.abs(ticks[1] - ticks[0]) || largest / 100 || 1;
  const needed = Math.floor(Math.log10(largest || 1)) - Math.floor(Math.log10(step)) + 2;
  const maximumSignificantDigits = Math.min(17, Math.max(2, needed));
  let notation = largest >= 100_000 && needed <= 4 ? "compact" : "standard";
  if (largest >= 1e15 || largest < 1e-6) notation = "scientific";
  return ticks.map((tick) =>
    tick ? tick.toLocaleString("en", { notation, maximumSignificantDigits }) : "0",
  );
}

// By distance on the screen, since a spike and its neighbours may share one pixel's width.
function nearest(plot, left, top) {
  let [best, least] = [null, Infinity];
  plot.data[1].forEach((value, at) => {
    if (value === null) return;
    const distance = Math.hypot(plot.valToPos(plot.data[0][at], "x") - left, plot.valToPos(value, "y") - top);
    if (distance < least) [best, least] = [at, distance];
  });
  return best;
}

function drawMark({ ctx, bbox, scales, valToPos }, marked) {
  if (!(scales.x.min <= marked && marked <= scales.x.max)) return;
  ctx.save();
  ctx.fillStyle = `${COLORS[2]}66`;
  const width = 6 * devicePixelRatio;
  ctx.fillRect(valToPos(marked, "x", true) - width / 2, bbox.top, width, bbox.height);
  ctx.restore();
}
