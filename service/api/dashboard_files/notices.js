// What an operator must not miss, at the top of the page: faults first, then what limits the figures.

import { byId, html, refill } from "./elements.js";
import { throttledParts } from "./heat.js";
import { clockTime } from "./numbers.js";

const dismissed = new Set();

// A fault stays after its lane is back, since a restart takes less time than anyone looks away.
function laneNotice(lane) {
  const fault = JSON.stringify([lane.device, lane.last_error_at]);
  const isDown = lane.state !== "ready";
  if (!isDown && (!lane.last_error || dismissed.has(fault))) return null;
  const when = lane.last_error_at ? ` at ${clockTime(1000 * lane.last_error_at)}` : "";
  const state = isDown ? "is down and being started again" : "has been started again";
  const words = `${lane.device} (${lane.models.join(", ")}) failed${when}, and ${state}. Cause: ${lane.last_error ?? "unknown"}`;
  const button = !isDown && html("button", "", "Dismiss");
  if (button) button.dataset.fault = fault;
  return html("p", `caution fault ${isDown ? "bad" : ""}`, html("span", "", words), button);
}

function cautions({ models, contention: { lanes, profile, reload_error } }) {
  const standIns = lanes.filter((lane) => lane.stand_in).map((lane) => lane.device);
  return [
    standIns.length && `Stand-ins: ${standIns.join(", ")}. Their timings say nothing about a real DLA or GPU.`,
    ...models
      .filter((model) => model.notes.length)
      .map((model) => `${model.name} runs on ${model.devices.join(", ")}. ${model.notes.join(" ")}`),
    profile.reason,
    reload_error,
  ].filter(Boolean);
}

export function drawNotices(feed) {
  const unserved = [...feed.models, ...feed.pipelines].filter((model) => !model.ready);
  const down = feed.cameras.filter((camera) => camera.state === "down").map((camera) => camera.name);
  const hot = throttledParts(feed.contention.heat).join(", ");
  refill(
    byId("faults"),
    ...unserved.map(({ name }) => html("p", "caution bad", `${name} has no lane left. Its requests fail with 503.`)),
    ...feed.contention.lanes.map(laneNotice),
    down.length && html("p", "caution bad", `${down.length > 1 ? "Cameras" : "Camera"} down: ${down.join(", ")}.`),
    feed.mqtt?.error && html("p", "caution bad", `Events do not reach ${feed.mqtt.url}. ${feed.mqtt.error}`),
    hot && html("p", "caution bad", `Heat is lowering the clock of: ${hot}. Runs are slower for that, so check the cooling.`),
  );
  refill(byId("cautions"), ...cautions(feed).map((text) => html("p", "caution", text)));
}

byId("faults").addEventListener("click", ({ target }) => {
  if (!target.dataset.fault) return;
  dismissed.add(target.dataset.fault);
  target.parentElement.remove();
});
