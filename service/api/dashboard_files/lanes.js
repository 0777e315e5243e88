// The state of each lane, and what really runs it.

import { badge, byId, html, refill, table } from "./elements.js";
import { clockTime, percent, sum, whole } from "./numbers.js";

const RECENT_SECONDS = 5;
const STATE_TONES = { ready: "good", starting: "hot" };

export function drawLanes(feed) {
  const seconds = feed.lastSeconds(RECENT_SECONDS);
  const rows = feed.contention.lanes.map((lane) => {
    const busy = sum(seconds.map((second) => second.busy[lane.device] ?? 0)) / Math.max(1, seconds.length);
    const state = badge(lane.state, STATE_TONES[lane.state] ?? "bad");
    const name = html("span", "", html("b", "", `${lane.device} `), state);
    return [name, percent(busy), whole(lane.queue_depth), whole(lane.holds), whole(lane.restarts)];
  });
  const lanes = table(["Device", "Busy", "Queue", "Holds", "Restarts"], rows);
  [...lanes.tBodies[0].rows].forEach((row, index) => row.after(remarks(feed.contention.lanes[index])));
  refill(byId("lanes"), html("h2", "", "Lanes"), lanes);
}

function remarks(lane) {
  const when = lane.last_error_at ? `, at ${clockTime(1000 * lane.last_error_at)}` : "";
  const fault = lane.last_error && html("small", "bad", `Last fault${when}: ${lane.last_error}`);
  const cell = html("td", "", html("small", "", `${lane.models.join(", ")} on ${lane.hardware}`), fault);
  cell.colSpan = 5;
  return html("tr", "under", cell);
}
