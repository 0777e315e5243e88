// A tile for each camera: its latest analysed frame with that frame's own boxes, its rate and its frames' age.
// One request brings the pictures of all the tiles in view, since a browser opens only six connections to a server.

import { badge, byId, figure, html, refill } from "./elements.js";
import { ask } from "./feed.js";
import { clockTime, counted, short, sum, whole } from "./numbers.js";
import { drawDetections, drawTrails } from "./overlay.js";

const MOST_PICTURES_A_SECOND = 40; // of all cameras together: the server encodes each
const LEAST_INTERVAL_MS = 100;
const RETRY_MS = 1000;
const TRAIL_S = 1.5;
const STATE_TONES = { streaming: "good", connecting: "hot", ended: "dark" };

class Tile {
  frameNumber = "";
  isInView = false;
  #heading = html("div", "heading");
  #frame = html("div", "frame");
  #figures = html("dl", "figures");
  #remarks = html("div", "remarks");
  #trails = new Map(); // by track
  element = html("section", "card camera", this.#heading, this.#frame, this.#figures, this.#remarks);

  constructor(name) {
    this.name = this.element.dataset.camera = name;
    this.#frame.setAttribute("role", "img");
  }

  describe(camera) {
    const isIdle = camera.state === "streaming" && !camera.fps;
    const state = isIdle ? badge("no events", "hot") : badge(camera.state, STATE_TONES[camera.state] ?? "bad");
    refill(this.#heading, html("h2", "", `${camera.name} `, state));
    this.#frame.classList.toggle("old", isIdle || camera.state !== "streaming");
    refill(
      this.#figures,
      figure("Frames a second", short(camera.fps), camera.source_fps && `of ${short(camera.source_fps)}`),
      figure("Age", short(camera.age_ms), `of ${short(camera.deadline_ms)} ms`),
    );
    const fault = camera.state === "streaming" ? isIdle && camera.last_refusal : camera.state !== "ended" && camera.last_error;
    refill(this.#remarks, html("p", "quiet", facts(camera)), fault && html("p", "caution bad", fault));
  }

  // The picture and its boxes change in one step.
  show(event, bitmap) {
    const canvas = Object.assign(html("canvas"), { width: bitmap.width, height: bitmap.height });
    canvas.getContext("bitmaprenderer").transferFromImageBitmap(bitmap);
    const { detections, classes, image, frame, time } = event;
    const best = classes?.[0] && `${classes[0].label} ${classes[0].score.toFixed(2)}`;
    const leftOut = sum(Object.values(event.crops_left_out ?? {}));
    const words = [best, leftOut && `${counted(leftOut, "crop")} left out`, clockTime(1000 * time)].filter(Boolean);
    this.#frame.style.setProperty("--aspect", image.width / image.height);
    this.#frame.replaceChildren(canvas, html("span", "stamp", words.join(" · ")));
    this.#frame.ariaLabel = `${this.name}: ${detections ? counted(detections.length, "object") : (best ?? "a frame")}`;
    this.#extendTrails(event);
    if (detections) {
      drawTrails(this.#frame, detections, this.#trails, image);
      drawDetections(this.#frame, detections, image);
    }
    this.frameNumber = this.#frame.dataset.frame = frame;
  }

  #extendTrails({ detections = [], frame, time }) {
    if (frame < this.frameNumber) this.#trails.clear(); // the server has started again, and its numbers with it
    for (const { track_id: id, box } of detections.filter((each) => each.track_id)) {
      this.#trails.set(id, [...(this.#trails.get(id) ?? []), { time, x: (box[0] + box[2]) / 2, y: (box[1] + box[3]) / 2 }]);
    }
    for (const [id, points] of this.#trails) {
      const recent = points.filter((point) => Math.abs(time - point.time) < TRAIL_S);
      if (recent.length) this.#trails.set(id, recent);
      else this.#trails.delete(id);
    }
  }
}

function facts({ model, width, height, decoder, frames, reconnections, events_lost: eventsLost }) {
  const skips = Object.entries(frames.skipped).filter(([, count]) => count);
  return [
    model,
    width && `${width}×${height}`,
    decoder,
    `${whole(frames.analysed)} analysed`,
    skips.length && `skipped: ${skips.map(([reason, count]) => `${whole(count)} ${reason}`).join(", ")}`,
    reconnections && counted(reconnections, "reconnection"),
    eventsLost && `${counted(eventsLost, "event")} lost by slow subscribers`,
  ].filter(Boolean).join(" · ");
}

function decoded(base64) {
  return createImageBitmap(new Blob([Uint8Array.from(atob(base64), (each) => each.charCodeAt(0))], { type: "image/jpeg" }));
}

export class Cameras {
  #tiles = new Map();
  #isPolling = false;
  #watcher = new IntersectionObserver((entries) => {
    for (const { target, isIntersecting } of entries) {
      const tile = this.#tiles.get(target.dataset.camera);
      if (tile?.element === target) tile.isInView = isIntersecting;
    }
    this.#poll();
  });

  draw({ cameras, mqtt }) {
    const names = cameras.map((camera) => camera.name);
    if (names.join("/") !== [...this.#tiles.keys()].join("/")) {
      this.#tiles = new Map(names.map((name) => [name, this.#tiles.get(name) ?? new Tile(name)]));
      const elements = [...this.#tiles.values()].map((tile) => tile.element);
      byId("cameras").replaceChildren(...elements);
      byId("cameras").classList.toggle("many", names.length > 4);
      this.#watcher.disconnect();
      elements.forEach((element) => this.#watcher.observe(element));
    }
    for (const camera of cameras) this.#tiles.get(camera.name).describe(camera);
    byId("broker").hidden = !mqtt;
    if (mqtt) {
      const counts = ["published", "waiting", "lost"].map((key) => `${whole(mqtt[key])} ${key}`).join(", ");
      const state = mqtt.connected ? badge("connected", "good") : badge("not connected", "bad");
      refill(byId("broker"), `Events to ${mqtt.url} `, state, ` ${counts}`);
    }
    this.#poll();
  }

  // Ends when nothing is in view. The page's own poll reports a server that does not answer.
  async #poll() {
    if (this.#isPolling) return;
    this.#isPolling = true;
    let tiles;
    while (!document.hidden && (tiles = [...this.#tiles.values()].filter((tile) => tile.isInView)).length) {
      const interval = pause(Math.max(LEAST_INTERVAL_MS, (1000 * tiles.length) / MOST_PICTURES_A_SECOND));
      await fetchPictures(tiles).catch(() => pause(RETRY_MS));
      await interval;
    }
    this.#isPolling = false;
  }
}

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

async function fetchPictures(tiles) {
  const query = new URLSearchParams(tiles.map((tile) => ["camera", `${tile.name}:${tile.frameNumber}`]));
  query.set("size", tiles[0].element.clientWidth > 420 ? "large" : "small");
  const { pictures } = await ask(`dashboard/pictures?${query}`);
  for (const { event, jpeg } of pictures) tiles.find((tile) => tile.name === event.camera).show(event, await decoded(jpeg));
}
