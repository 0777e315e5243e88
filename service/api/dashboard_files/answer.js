// A model's reply to the image that was tried: its objects, classes or outputs.

import { cropWords, shortfalls } from "./crops.js";
import { byId, html, table } from "./elements.js";
import { outputViews } from "./features.js";
import { counted, short } from "./numbers.js";
import { drawDetections, highlight, toneOf } from "./overlay.js";

export function showAnswer(answer, picture) {
  const { model, device, image, detections, classes, outputs, timing_ms: timing } = answer;
  const frame = byId("frame");
  frame.style.setProperty("--aspect", image.width / image.height);
  frame.hidden = !picture && !detections;
  frame.replaceChildren(...(picture ? [picture] : []));
  const stages = ["queue", "preprocess", "infer", "postprocess"].map((stage) => `${stage} ${short(timing[stage])}`);
  const what = detections ? `found ${counted(detections.length, "object")}` : "answered";
  const found = detections ?? classes ?? [];
  byId("answer").replaceChildren(
    ...[
      html("p", "", html("b", "", model), ` ${what} in ${short(timing.total)} ms on ${device}`),
      html("p", "quiet", `${stages.join(", ")} ms`),
      !picture && html("p", "caution", "This browser cannot show the file as the server read it. Try a JPEG or a PNG."),
      ...shortfalls(answer).map((words) => html("p", "caution", words)),
      found.length && scoreTable(found, Boolean(detections)),
      ...outputViews(outputs ?? {}),
    ].filter(Boolean),
  );
  if (detections) drawDetections(frame, detections, image); // last, since labels go by the frame's final size
  byId("try").scrollIntoView({ block: "nearest" });
}

function scoreTable(found, hasBoxes) {
  const cropLines = ({ crops = {} }) => Object.entries(crops).map(([model, result]) => html("small", "", `${model}: ${cropWords(result)}`));
  const name = (each) => html("span", "", each.label, ...cropLines(each));
  const rows = found.map((each, rank) => [name(each), scoreBar(each.score, toneOf(each, rank)), each.score.toFixed(2)]);
  const scores = table(["Class", "", "Score"], rows);
  if (hasBoxes) {
    [...scores.tBodies[0].rows].forEach((row, rank) => {
      row.tabIndex = 0;
      for (const kind of ["pointerenter", "focus"]) row.addEventListener(kind, () => highlight(byId("frame"), rank));
      for (const kind of ["mouseleave", "blur"]) row.addEventListener(kind, () => highlight(byId("frame"), null));
    });
  }
  return html("div", "rows", scores);
}

function scoreBar(score, colour) {
  const filled = html("div", colour);
  filled.style.width = `${100 * Math.min(1, Math.max(0, score))}%`;
  return html("div", "score", filled);
}
