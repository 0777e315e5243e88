// A card for each pipeline and model: its latency against its deadline, how its requests ended, and what slows it.

import { drawLines, drawRates, newChart } from "./charts.js";
import { byId, figure, html, legendItem, refill, table, tone } from "./elements.js";
import { partsOf } from "./feed.js";
import { duration, median, NONE, percent, short, sum, whole } from "./numbers.js";

const RECENT_SECONDS = 10;
const FARTHEST_DEADLINE = 20; // times the latency; a farther one would flatten the lines

const NO_REQUESTS = { outcomes: {}, refusals: {}, p50_ms: null, p99_ms: null, deadlines_ms: null };

// Each has a count in one second of the history, and in the totals of /v1/contention.
function outcome(words, className, ...keys) {
  return { words, className, count: ({ outcomes }) => sum(keys.map((key) => outcomes[key] ?? 0)) };
}

function refusal(reason, className) {
  return { words: `refused for ${reason}`, className, count: ({ refusals }) => refusals[reason] ?? 0 };
}

const ON_TIME = outcome("on time", "calm", "on_time");
const ENDINGS = [
  ON_TIME,
  outcome("late or dropped", "bad", "late", "dropped"),
  outcome("failed in the server", "tone-5", "failed"),
  refusal("bandwidth", "hot"),
  refusal("deadline", "tone-3"),
  refusal("queue", "tone-2"),
  refusal("memory", "tone-4"),
  outcome("invalid, such as a damaged image", "tone-0", "invalid"),
  outcome("abandoned by the client", "dark", "abandoned"),
];

const during = (second, model) => second.models[model.name] ?? NO_REQUESTS;

export function drawModels(feed) {
  const { models, pipelines } = feed;
  const contents = [
    ...pipelines.map((each, index) => [each, tone(models.length + index), "pipeline", cropsTable(each), cropsFrom(each)]),
    ...models.map((each, index) => [each, tone(index), each.devices.join(", "), slowdownTable(feed, each), runFacts(feed, each)]),
  ];
  const cards = byId("models");
  if (cards.children.length !== contents.length) cards.replaceChildren(...contents.map(newCard));
  contents.forEach(([model, colour, where, details, sentences], index) => {
    const [heading, facts, figures, latencyLegend, latency, , endings, totals, bottom] = cards.children[index].children;
    const terms = `${where} · priority ${model.priority}`;
    refill(heading, html("h2", "", html("span", `key ${colour}`), model.name), html("span", "quiet", terms));
    refill(facts, sentences.filter(Boolean).join(" "));
    // A pipeline's requests are counted on its own card, so a model that only works for one has no charts to show.
    const isCalled = feed.contention.models.find((each) => each.name === model.name).offered > 0;
    cards.children[index].classList.toggle("brief", !isCalled && pipelinesWith(feed, model).length > 0);
    refill(figures, ...recentFigures(feed, model));
    drawLatency(latencyLegend, latency, feed, model, colour);
    drawEndings(totals, endings, feed, model);
    refill(bottom, details);
  });
}

function cropsFrom({ detector, crops }) {
  const uses = crops.map(({ model, classes }) => `${classes ? classes.join(", ") : "all"} to ${model}`);
  return [`${detector} detects, and its crops go on: ${uses.join("; ")}.`];
}

function cropsTable({ crops }) {
  const row = (each) => [each.model, ...[each.done, each.left_out, each.over_max_count].map(whole)];
  return table(["Crops", "Done", "Left out for time", "Beyond max_count"], crops.map(row));
}

function pipelinesWith({ pipelines }, { name }) {
  return pipelines.filter((each) => each.detector === name || each.crops.some((crop) => crop.model === name)).map((each) => each.name);
}

function runFacts(feed, model) {
  const { name, segments, max_batch: maxBatch } = model;
  const seconds = feed.lastSeconds(RECENT_SECONDS);
  const [runs, inputs] = [0, 1].map((index) => sum(seconds.map((second) => second.runs?.[name]?.[index] ?? 0)));
  const users = pipelinesWith(feed, model);
  const rate = runs && runs / sum(seconds.map((second) => second.length_s));
  const shares = segments.map(({ device, share }) => `${device.toUpperCase()} ${percent(share)}`);
  return [
    segments.length && `Segments: ${shares.join(" → ")} of its multiply-adds.`,
    maxBatch > 1 && `Batches of up to ${maxBatch}${runs ? `, lately ${short(inputs / runs)} on average` : ""}.`,
    users.length && `Works for ${users.join(", ")}, and runs ${short(rate)} times a second in all.`,
  ];
}

function newCard() {
  return html(
    "section",
    "card model",
    html("div", "heading"),
    html("p", "quiet facts"),
    html("dl", "figures"),
    html("ul", "legend"),
    newChart("Latency in milliseconds"),
    html("p", "legend", html("b", "", "Requests a second")),
    newChart("Requests a second, by how they ended"),
    html("ul", "legend endings"),
    html("div", "slowdowns"),
  );
}

function recentFigures(feed, model) {
  const seconds = feed.lastSeconds(RECENT_SECONDS);
  const own = seconds.map((second) => during(second, model));
  const answered = own.filter((each) => each.p50_ms !== null);
  const offered = sum(own.flatMap((each) => Object.values(each.outcomes)));
  const onTime = sum(own.map(ON_TIME.count));
  const tail = answered.length ? Math.max(...answered.map((each) => each.p99_ms)) : null;
  const rate = offered && offered / sum(seconds.map((second) => second.length_s));
  return [
    figure(`Last ${RECENT_SECONDS} s`, short(rate), "a second"),
    figure("On time", offered ? percent(onTime / offered) : NONE, "", onTime < 0.99 * offered ? "hot" : ""),
    figure("Typical p50", short(median(answered.map((each) => each.p50_ms))), "ms"),
    figure("Worst p99", short(tail), "ms", answered.some((each) => each.outcomes.late) ? "bad" : ""),
  ];
}

// Requests may bring their own deadlines. The line is then the tightest of each second, and not the default.
function drawLatency(legend, chart, feed, model, colour) {
  const [p50, p99] = ["p50_ms", "p99_ms"].map((key) => (second) => during(second, model)[key]);
  const slowest = Math.max(0, ...feed.seconds.map(p99));
  const fits = (deadline) => !slowest || deadline < FARTHEST_DEADLINE * slowest;
  const seen = feed.seconds.flatMap((second) => during(second, model).deadlines_ms ?? []);
  const areOwn = seen.some((deadline) => Math.abs(deadline - model.deadline_ms) > 0.01);
  const [least, most] = areOwn ? [Math.min(...seen), Math.max(...seen)] : [model.deadline_ms, model.deadline_ms];
  const range = least === most ? duration(least) : `${duration(least)} to ${duration(most)}, the tightest drawn`;
  const words = areOwn ? `requests' own deadlines: ${range}` : `deadline ${range}`;
  refill(
    legend,
    html("li", "", html("b", "", "Latency, ms")),
    legendItem(`stroke ${colour}`, "p50"),
    legendItem(`stroke faint ${colour}`, "p99"),
    legendItem("stroke dashed bad", `${words}${fits(least) ? "" : ", far above"}`),
  );
  const tightest = (second) => during(second, model).deadlines_ms?.slice(0, 1).find(fits);
  const lines = [{ className: `faint ${colour}`, value: p99 }, { className: colour, value: p50 }];
  if (areOwn) lines.unshift({ className: "dashed bad deadline", value: tightest });
  const limits = !areOwn && fits(least) ? [{ className: "bad deadline", value: least }] : [];
  drawLines(chart, feed, { lines, limits, height: 112 });
}

function drawEndings(legend, chart, feed, model) {
  const counts = feed.contention.models.find((each) => each.name === model.name);
  const totals = { outcomes: counts, refusals: counts.refusals };
  const seen = ENDINGS.filter((ending) => ending === ON_TIME || ending.count(totals));
  refill(
    legend,
    html("li", "", "In all:"),
    ...seen.map(({ className, words, count }) => legendItem(className, `${whole(count(totals))} ${words}`)),
  );
  const layers = seen.map(({ className, count }) => ({ className, count: (second) => count(during(second, model)) }));
  drawRates(chart, feed, { layers, height: 84 });
}

function slowdownTable(feed, model) {
  const replicas = partsOf(model).flatMap((part) => feed.contention.replicas.filter((replica) => replica.model === part));
  const times = (ratio) => (ratio === null ? NONE : `${ratio.toFixed(2)}×`);
  const rows = replicas.map((replica) => [
    `${replica.device}, ${replica.precision.toUpperCase()}${replica.model.slice(model.name.length)}`,
    duration(replica.solo_ms),
    times(replica.predicted_slowdown),
    times(replica.observed_slowdown),
  ]);
  return table(["Slowdown", "Alone", "Predicted", "Observed"], rows);
}
