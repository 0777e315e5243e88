// Charts of the last minutes, with a point or a bar for each second.

import { svg } from "./elements.js";
import { KEPT_SECONDS } from "./feed.js";
import { roundUp, short, sum } from "./numbers.js";

const LEFT = 40;
const TOP = 6;
const DOT = "m-1.5 0a1.5 1.5 0 1 0 0 -0.01"; // for a second with no neighbour
const SPANS_S = [30, 60]; // while the history is young

// `most` is the largest value that must fit. Draws the axes into `chart`, and returns the scales.
function frame(chart, feed, { height, most, ticks, withTimes }) {
  const width = chart.clientWidth;
  const bottom = height - (withTimes ? 18 : 6);
  const step = roundUp(most / ticks);
  const steps = Math.ceil(most / step);
  const now = feed.nowMs / 1000;
  const span = SPANS_S.find((each) => now - each < (feed.seconds[0]?.ended_s ?? now)) ?? KEPT_SECONDS;
  const x = (seconds) => (width - Math.min(1, (now - seconds) / span) * (width - LEFT)).toFixed(1);
  const y = (value) => (bottom - (value / (step * steps)) * (bottom - TOP)).toFixed(1);
  chart.setAttribute("height", height);
  chart.replaceChildren();
  for (let tick = 0; tick <= steps; tick++) {
    chart.append(
      svg("path", { class: "grid", d: `M${LEFT} ${y(tick * step)}H${width}` }),
      svg("text", { x: LEFT - 6, y: y(tick * step), dy: 4, "text-anchor": "end" }, short(tick * step)),
    );
  }
  for (const [ago, anchor] of withTimes ? [[span, "start"], [span / 2, "middle"], [0, "end"]] : []) {
    chart.append(svg("text", { x: x(now - ago), y: height - 2, "text-anchor": anchor }, ago ? `${ago} s ago` : "now"));
  }
  return { x, y, width };
}

export const newChart = (label) => svg("svg", { class: "chart", role: "img", "aria-label": label });

// A line is {className, value(second)}, with null where it is unknown: that leaves a gap, never a zero.
// A limit is {className, value}.
export function drawLines(chart, feed, { lines, limits, height, withTimes }) {
  const values = lines.flatMap((line) => feed.seconds.map((second) => line.value(second) ?? 0));
  const most = Math.max(...values, ...limits.map((limit) => limit.value)) || 1;
  const { x, y, width } = frame(chart, feed, { height, most, ticks: 5, withTimes });
  for (const { className, value } of limits) {
    chart.append(svg("path", { class: `line dashed ${className}`, d: `M${LEFT} ${y(value)}H${width}` }));
  }
  for (const { className, value } of lines) {
    const steps = feed.seconds.map((second, index) => {
      if (value(second) == null) return "";
      const point = `${x(second.ended_s)} ${y(value(second))}`;
      const [before, after] = [index - 1, index + 1].map((at) => feed.seconds[at] && value(feed.seconds[at]) != null);
      return before ? `L${point}` : `M${point}${after ? "" : DOT}`;
    });
    chart.append(svg("path", { class: `line ${className}`, d: steps.join("") }));
  }
}

// The layers, each {className, count(second)}, are stacked from the first up, as rates.
export function drawRates(chart, feed, { layers, height }) {
  const stacked = (second, depth) => sum(layers.slice(0, depth).map((layer) => layer.count(second))) / second.length_s;
  const most = Math.max(2, ...feed.seconds.map((second) => stacked(second, layers.length)));
  const { x, y } = frame(chart, feed, { height, most, ticks: 3, withTimes: true });
  layers.forEach(({ className, count }, depth) => {
    const bars = feed.seconds.filter(count).map((second) => {
      const [left, right] = [x(second.ended_s - second.length_s), x(second.ended_s)];
      const [low, high] = [y(stacked(second, depth)), y(stacked(second, depth + 1))];
      return `M${left} ${low}V${high}H${right}V${low}z`;
    });
    chart.append(svg("path", { class: `fill ${className}`, d: bars.join("") }));
  });
}
