// The runs on each lane, with the stretches in which lanes ran at once and those in which a job was held back.

import { byId, legendItem, refill, svg, tone } from "./elements.js";
import { partsOf } from "./feed.js";
import { clockTime, counted, duration, median, percent, roundUp, short, sum } from "./numbers.js";

const LEFT = 52;
const ROW = 40;
const AXIS = 20;
const GAP = 0.6; // keeps runs that touch apart
const PIXELS_A_RUN = 18; // at most
const PIXELS_A_TICK = 80;
const NOTHING_YET = "Nothing has run yet. Try an image below, or send load with abreast bench.";
const REACH = 24; // pixels from a run at which a finger still means it
const REPLY_MS = 20; // about how long after its run a job is heard of

// The stretches in which two or more runs are under way, as [start, end].
function overlaps(runs) {
  const edges = runs.flatMap((run) => [[run.start, 1], [run.end, -1]]).sort((a, b) => a[0] - b[0] || a[1] - b[1]);
  const stretches = [];
  let running = 0;
  for (const [at, step] of edges) {
    running += step;
    if (running === 2 && step > 0) stretches.push([at, at]);
    if (running === 1 && step < 0) stretches.at(-1)[1] = at;
  }
  return stretches;
}

export class Timeline {
  #feed;
  #frozen = null;
  #view = null;
  #marked = null;

  constructor(feed) {
    this.#feed = feed;
    byId("span").addEventListener("change", () => this.draw());
    byId("freeze").addEventListener("click", () => this.#freeze(!this.#frozen));
    byId("runs").addEventListener("pointermove", (event) => this.#mark(this.#runAt(event)));
    byId("runs").addEventListener("pointerdown", (event) => this.#choose(this.#runAt(event)));
    byId("runs").addEventListener("keydown", (event) => this.#press(event));
  }

  #freeze(isFrozen) {
    this.#frozen = isFrozen ? { ...this.#feed } : null;
    this.#marked = null;
    refill(byId("freeze"), isFrozen ? "Resume" : "Freeze");
    refill(byId("frozen"), isFrozen && `frozen at ${clockTime(Date.now())}`);
    byId("frozen").hidden = !isFrozen;
    this.draw();
  }

  draw() {
    const { runs, models, contention, nowMs, knownFromMs } = this.#frozen ?? this.#feed;
    const devices = contention.lanes.map((lane) => lane.device);
    const width = byId("runs").clientWidth;
    const { from, to } = chooseWindow(runs, nowMs, width - LEFT);
    const shown = runs.filter((run) => run.end > from && run.start - run.held < to);
    const x = (ms) => LEFT + ((Math.min(to, Math.max(from, ms)) - from) / (to - from)) * (width - LEFT);
    const bar = (start, end, top, height) => rectangle(x(start), x(end), top, height);
    const top = (run) => ROW * devices.indexOf(run.device);
    const layer = (className, parts) => svg("path", { class: className, d: parts.join("") });
    const bottom = ROW * devices.length;
    const together = overlaps(shown);

    byId("runs").setAttribute("height", bottom + AXIS);
    byId("runs").replaceChildren(
      layer("unknown", [bar(from, knownFromMs, 0, bottom)]),
      layer("fill both", together.map(([start, end]) => bar(start, end, 0, bottom))),
      ...axes(devices, width, to - from),
      layer("fill hot hold", shown.map((run) => bar(run.start - run.held, run.start, top(run) + 17, 6))),
      ...models.map(partsOf).map((parts, index) => {
        const own = shown.filter((run) => parts.includes(run.model));
        return layer(`fill run ${tone(index)}`, own.map((run) => bar(run.start, run.end, top(run) + 9, 22)));
      }),
      layer("fill bad", shown.filter((run) => run.late).map((run) => bar(run.start, run.end, top(run) + 3, 4))),
    );
    refill(
      byId("timeline-legend"),
      ...models.map(({ name }, index) => legendItem(tone(index), name)),
      legendItem("both", "lanes overlap"),
      legendItem("thin hot", "held back for another lane"),
      legendItem("thin bad", "answered late"),
    );
    const summary = runs.length ? summarise(shown, together, Math.max(from, knownFromMs), to, nowMs) : NOTHING_YET;
    this.#view = { shown, devices, x, summary };
    this.#mark(shown.includes(this.#marked) ? this.#marked : null);
  }

  // The nearest in the pointer's lane. A run comes before another's hold, which may lie under it.
  #runAt(event) {
    const { shown, devices, x } = this.#view;
    const frame = byId("runs").getBoundingClientRect();
    const [left, device] = [event.clientX - frame.left, devices[Math.floor((event.clientY - frame.top) / ROW)]];
    const gap = (start, end) => Math.max(0, x(start) - left, left - x(end));
    const distance = (run) => Math.min(gap(run.start, run.end), gap(run.start - run.held, run.start) + GAP);
    return nearest(shown.filter((run) => run.device === device && distance(run) <= REACH), distance);
  }

  #press(event) {
    if (event.key === "Escape") return this.#freeze(false);
    const step = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 }[event.key];
    if (!step) return;
    event.preventDefault();
    const { shown, devices } = this.#view;
    const from = this.#marked;
    if (!from) return this.#choose(shown.at(-1));
    const lanes = (run) => step * (devices.indexOf(run.device) - devices.indexOf(from.device));
    const ahead = (run) => step * (run.start - from.start);
    const isSideways = event.key === "ArrowLeft" || event.key === "ArrowRight";
    const runs = shown.filter((run) => (isSideways ? lanes(run) === 0 && ahead(run) > 0 : lanes(run) > 0));
    const nextLane = Math.min(...runs.map(lanes));
    this.#choose(nearest(runs.filter((run) => lanes(run) === nextLane), (run) => Math.abs(ahead(run))));
  }

  // Freezes too, or the run would be gone a second later.
  #choose(run) {
    if (!run) return;
    if (!this.#frozen) this.#freeze(true);
    this.#mark(run);
  }

  #mark(run) {
    const { shown, devices, x, summary } = this.#view;
    this.#marked = run;
    byId("runs").querySelector(".marked")?.remove();
    refill(byId("timeline-summary"), run ? describe(run, shown) : summary);
    if (!run) return;
    const frame = { x: x(run.start) - 2, y: ROW * devices.indexOf(run.device) + 7, height: 26, rx: 2 };
    byId("runs").append(svg("rect", { class: "marked", ...frame, width: x(run.end) - x(run.start) + 4 - GAP }));
  }
}

const nearest = (runs, distance) => [...runs].sort((a, b) => distance(a) - distance(b))[0];

// Ends at the last run, so that a single request stays in view. Under load it ends a little earlier, since runs that
// are still under way are not known yet, and their lanes would look idle.
function chooseWindow(runs, nowMs, pixels) {
  const recent = runs.slice(-200);
  const lengths = recent.map((run) => run.end - run.start);
  const fitted = recent.length ? roundUp(Math.max(20, (median(lengths) * pixels) / PIXELS_A_RUN)) : 1000;
  const span = Number(byId("span").value) || fitted;
  if (!recent.length) return { from: nowMs - span, to: nowMs };
  const lastEnd = Math.max(...recent.map((run) => run.end));
  const to = Math.min(lastEnd + span / 20, nowMs - Math.min(Math.max(...lengths) + REPLY_MS, span));
  return { from: to - span, to };
}

function rectangle(left, right, top, height) {
  const width = Math.max(GAP, right - left - GAP).toFixed(1);
  return right > left ? `M${left.toFixed(1)} ${top}h${width}v${height}h-${width}z` : "";
}

function axes(devices, width, span) {
  const parts = devices.flatMap((device, row) => [
    svg("text", { class: "lane-name", x: 0, y: ROW * row + 25 }, device),
    svg("path", { class: "grid", d: `M${LEFT} ${ROW * (row + 1)}H${width}` }),
  ]);
  const step = roundUp((span * PIXELS_A_TICK) / (width - LEFT));
  const bottom = ROW * devices.length;
  for (let at = 0; at <= span * 1.001; at += step) {
    const x = LEFT + (at / span) * (width - LEFT);
    const anchor = at === 0 ? "start" : x > width - 20 ? "end" : "middle";
    parts.push(
      svg("path", { class: "grid", d: `M${x} ${bottom}v4` }),
      svg("text", { x, y: bottom + 16, "text-anchor": anchor }, at ? duration(at) : "0"),
    );
  }
  return parts;
}

function summarise(shown, together, from, to, nowMs) {
  const shared = sum(together.map(([start, end]) => Math.max(0, Math.min(end, to) - Math.max(start, from))));
  const holds = shown.map((run) => run.held).filter(Boolean);
  const ago = nowMs - to > 2000 ? `, ${duration(Math.round((nowMs - to) / 1000) * 1000)} ago` : "";
  return [
    `${counted(shown.length, "run")} in ${duration(Math.max(0, to - from))}${ago}.`,
    shared ? `Lanes overlapped for ${percent(shared / (to - from))} of it.` : "No lanes overlapped.",
    holds.length ? `${counted(holds.length, "hold")}, ${duration(sum(holds))} in all.` : "No holds.",
    "Point at a run, or use the arrow keys, for its figures.",
  ].join(" ");
}

function describe(run, shown) {
  const others = shown.filter((other) => other.device !== run.device && other.start < run.end && other.end > run.start);
  const names = [...new Set(others.map((other) => `${other.model} on ${other.device}`))];
  return [
    `${run.model} ran ${run.inputs > 1 ? `a batch of ${run.inputs} ` : ""}for ${short(run.end - run.start)} ms on ${run.device},`,
    names.length ? `beside ${names.join(" and ")}.` : "alone.",
    run.held ? `It was held back for ${short(run.held)} ms.` : "",
    run.late ? "Its answer was late." : "",
  ].join(" ");
}
