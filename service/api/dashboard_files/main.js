// Polls the server while the tab is in view, and draws the page after each answer.

import { drawBandwidth } from "./bandwidth.js";
import { Cameras } from "./cameras.js";
import { byId, refill } from "./elements.js";
import { Feed, KeyRefused, useKey } from "./feed.js";
import { drawHeat } from "./heat.js";
import { drawLanes } from "./lanes.js";
import { drawModels } from "./models.js";
import { drawNotices } from "./notices.js";
import { duration } from "./numbers.js";
import { Timeline } from "./timeline.js";
import { Trial } from "./trial.js";

const POLL_INTERVAL_MS = 1000;

const feed = new Feed();
const cameras = new Cameras();
const timeline = new Timeline(feed);
const trial = new Trial(feed);
let timer;
let isPolling = false;

function showStatus(word, className, trouble, more) {
  refill(byId("status"), word);
  byId("status").className = `badge ${className}`;
  refill(byId("trouble"), trouble, more);
  byId("trouble").className = `caution ${className}`;
  byId("trouble").hidden = !trouble;
  trial.hearOfTrouble(trouble);
  byId("live").classList.toggle("stale", Boolean(trouble));
}

function askForKey(isNeeded) {
  const wasHidden = byId("key-form").hidden;
  byId("key-form").hidden = !isNeeded;
  if (isNeeded && wasHidden) byId("key").focus();
}

function draw() {
  if (!feed.contention) return;
  const { board, policy, uptime_s: uptimeS } = feed.contention;
  const mode = board.power_mode && `power mode ${board.power_mode}`;
  const facts = [board.name, mode, `policy ${policy}`, `up ${duration(1000 * Math.ceil(uptimeS))}`];
  refill(byId("about"), facts.filter(Boolean).join(" · "));
  drawNotices(feed);
  byId("live").hidden = false;
  cameras.draw(feed);
  trial.offerModels();
  drawModels(feed);
  drawBandwidth(feed);
  drawLanes(feed);
  drawHeat(feed);
  timeline.draw();
}

async function poll() {
  clearTimeout(timer);
  if (document.hidden || isPolling) return;
  isPolling = true;
  let isKeyRefused = false;
  const started = await feed.poll().catch((error) => {
    const old = feed.contention ? " The figures below are the last that came." : "";
    isKeyRefused = error instanceof KeyRefused;
    showStatus(isKeyRefused ? "key refused" : "offline", "bad", error.message, ` This page keeps trying.${old}`);
  });
  askForKey(isKeyRefused);
  isPolling = false;
  timer = setTimeout(poll, POLL_INTERVAL_MS);
  if (started === false) {
    showStatus("starting", "hot", "The server is building or loading its models. A first build can take minutes.");
  } else if (started) {
    const down = feed.contention.lanes.filter((lane) => lane.state !== "ready").map((lane) => lane.device);
    showStatus(down.length ? `${down.join(", ")} down` : "live", down.length ? "bad" : "good");
    draw();
  }
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(byId("key").value);
  byId("key").value = "";
  poll();
});
document.addEventListener("visibilitychange", poll);
addEventListener("resize", draw);
poll();
