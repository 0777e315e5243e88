// Temperatures, throttling and power. The card is left out on a machine with no sensors that is no Jetson.

import { drawLines, newChart } from "./charts.js";
import { badge, byId, figure, html, legendItem, refill } from "./elements.js";
import { short, whole } from "./numbers.js";

const reading = (name, value, unit) => (value == null ? figure(name, "unknown") : figure(name, short(value), unit));
const listed = (values, unit) => Object.entries(values).map(([name, value]) => `${name} ${short(value)} ${unit}`);

export const throttledParts = (heat) => Object.keys(heat.throttled).filter((part) => heat.throttled[part]);

export function drawHeat(feed) {
  const { heat, board } = feed.contention;
  const [card, temperatures] = [byId("heat"), Object.values(heat.temperatures_c)];
  card.hidden = !board.is_jetson && !temperatures.length && heat.module_w === null;
  if (card.hidden) return;
  if (!card.children.length) {
    const half = (label) => html("div", "", html("dl", "figures"), html("ul", "legend"), newChart(label), html("p", "quiet"));
    card.append(html("div", "heading"), html("div", "split", half("The highest temperature"), half("Power in watts")));
  }
  const [heading, { children: [left, right] }] = card.children;
  const parts = throttledParts(heat);
  const calm = Object.keys(heat.throttled).length ? badge("not throttled", "good") : badge("throttling unknown", "");
  refill(heading, html("h2", "", "Heat and power"), parts.length ? badge(`${parts.join(", ")} throttled`, "bad") : calm);
  drawHalf(left, feed, {
    figures: [reading("Hottest zone", temperatures.length ? Math.max(...temperatures) : null, "°C")],
    line: { words: "hottest zone, °C", className: "hot", value: (second) => second.hottest_c },
    parts: listed(heat.temperatures_c, "°C"),
  });
  const events = heat.overcurrent_events === null ? "unknown" : whole(heat.overcurrent_events);
  drawHalf(right, feed, {
    figures: [reading("Module", heat.module_w, "W"), figure("Overcurrent events since boot", events)],
    line: { words: "module, W", className: "tone-2", value: (second) => second.module_w },
    parts: listed(heat.rails_w, "W"),
  });
}

function drawHalf({ children: [figureList, legend, chart, note] }, feed, { figures, line, parts }) {
  refill(figureList, ...figures);
  refill(legend, legendItem(`stroke ${line.className}`, line.words));
  drawLines(chart, feed, { lines: [line], limits: [], height: 100, withTimes: true });
  refill(note, parts.join(" · "));
}
