// Draws detections over their picture: masks lowest, then boxes and key points, and labels above them all.

import { cropWords } from "./crops.js";
import { html, svg, tone } from "./elements.js";

const SEEN = 0.5; // the score from which a key point is drawn
// Between the 17 key points of a person in COCO.
const LIMBS = [
  [0, 1], [0, 2], [1, 3], [2, 4], [5, 6], [5, 7], [7, 9], [6, 8], [8, 10],
  [5, 11], [6, 12], [11, 12], [11, 13], [13, 15], [12, 14], [14, 16],
];

const resizes = new ResizeObserver((entries) => entries.forEach(({ target }) => placeLabels(target)));

// A track keeps its colour. Masks and skeletons of one class would merge, so each has a colour of its own.
export const toneOf = (found, rank) => tone(found.track_id ?? (found.mask || found.keypoints ? rank : found.class_id));

function layerOver({ width, height }, parts) {
  return svg("svg", { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none" }, ...parts);
}

function caption({ track_id: id, label, score, crops = {} }) {
  const own = `${id ? `#${id} ` : ""}${label}`;
  const more = Object.values(crops).filter((result) => !result.outputs).map(cropWords);
  return more.length ? [own, ...more].join(" · ") : `${own} ${score.toFixed(2)}`;
}

// `trails` has, by track, where its centre has lately been.
export function drawTrails(frame, detections, trails, image) {
  const path = (id) => `M${trails.get(id).map(({ x, y }) => `${x} ${y}`).join("L")}`;
  const tracked = detections.filter((each) => each.track_id);
  frame.append(layerOver(image, tracked.map((each) => svg("path", { class: `trail ${toneOf(each)}`, d: path(each.track_id) }))));
}

export function drawDetections(frame, detections, { width, height }) {
  const layer = (parts) => layerOver({ width, height }, parts);
  const each = (draw) =>
    detections.flatMap((detection, rank) =>
      [draw(detection)].flat().filter(Boolean).map((element) => {
        element.classList.add(toneOf(detection, rank));
        element.dataset.rank = rank;
        return element;
      }),
    );
  frame.append(
    layer(each(({ mask }) => mask && svg("path", { class: "mask", d: maskPath(mask) }))),
    ...each(({ box }) => outline(box, width, height)),
    layer(each(({ keypoints }) => keypoints && skeleton(keypoints))),
    ...each((detection) => html("span", "label", caption(detection))),
  );
  placeLabels(frame);
  resizes.observe(frame);
}

// Shows one detection alone, with its label even where that had no room. Null shows all.
export function highlight(frame, rank) {
  frame.classList.toggle("one", rank !== null);
  for (const part of frame.querySelectorAll("[data-rank]")) part.classList.toggle("chosen", part.dataset.rank === `${rank}`);
}

function outline([x1, y1, x2, y2], width, height) {
  const element = html("div", "box");
  const shares = { left: x1 / width, top: y1 / height, width: (x2 - x1) / width, height: (y2 - y1) / height };
  for (const [side, share] of Object.entries(shares)) element.style[side] = `${100 * share}%`;
  return element;
}

// Best first, each at the first corner of its box where it covers no other label.
function placeLabels(frame) {
  const { left: originX, top: originY, width, height } = frame.getBoundingClientRect();
  const boxes = [...frame.querySelectorAll(".box")].map((box) => box.getBoundingClientRect());
  const labels = [...frame.querySelectorAll(".label")].map((label) => [label, label.getBoundingClientRect()]);
  const within = (value, most) => Math.max(0, Math.min(value, most));
  const taken = [];
  labels.forEach(([label, { width: w, height: h }], rank) => {
    const { left, top, right, bottom } = boxes[rank];
    const places = [top - h, top, bottom, bottom - h].flatMap((y) =>
      [left - 1, right + 1 - w].map((x) => ({ x: within(x - originX, width - w), y: within(y - originY, height - h), w })),
    );
    const overlap = (a, b) => a.x < b.x + b.w && b.x < a.x + a.w && Math.abs(a.y - b.y) < h;
    const free = places.find((place) => !taken.some((other) => overlap(place, other)));
    if (free) taken.push(free);
    label.classList.toggle("crowded", !free);
    Object.assign(label.style, { left: `${(free ?? places[0]).x}px`, top: `${(free ?? places[0]).y}px` });
  });
}

// COCO's text holds each run's length in groups of 5 bits, and from the fourth on as a difference to the last but one.
function runLengths(text) {
  const lengths = [];
  let [value, unit] = [0, 1];
  for (const character of text) {
    const code = character.charCodeAt(0) - 48;
    [value, unit] = [value + (code & 31) * unit, unit * 32];
    if (code & 32) continue;
    lengths.push(value - (code & 16 ? unit : 0) + (lengths.length > 2 ? lengths.at(-2) : 0));
    [value, unit] = [0, 1];
  }
  return lengths;
}

// Runs go down each column, and background and object take turns.
function maskPath({ size: [height], counts }) {
  const strips = [];
  let at = 0;
  runLengths(counts).forEach((length, index) => {
    const end = at + length;
    while (index % 2 && at < end) {
      const down = Math.min(end - at, height - (at % height));
      strips.push(`M${Math.floor(at / height)} ${at % height}h1v${down}h-1z`);
      at += down;
    }
    at = end;
  });
  return strips.join("");
}

function skeleton(keypoints) {
  const points = keypoints.map(([x, y, score = 1]) => score >= SEEN && `${x} ${y}`);
  const limbs = points.length === 17 ? LIMBS.filter(([a, b]) => points[a] && points[b]) : [];
  const dots = points.filter(Boolean).map((point) => `M${point}h0`).join("");
  return [
    svg("path", { class: "limbs", d: limbs.map(([a, b]) => `M${points[a]}L${points[b]}`).join("") }),
    svg("path", { class: "rims", d: dots }),
    svg("path", { class: "joints", d: dots }),
  ];
}
