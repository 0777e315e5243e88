// What a pipeline's other models said of a detection, in a few words.

import { counted } from "./numbers.js";

const MOST_LABELS = 3;

// ImageNet's labels list their synonyms.
const firstName = (label) => label.split(", ")[0];

export function cropWords({ classes, detections, outputs }) {
  if (classes) return classes.length ? `${firstName(classes[0].label)} ${classes[0].score.toFixed(2)}` : "no class";
  if (!detections) return Object.entries(outputs ?? {}).map(([name, { shape }]) => `${name} ${shape.join("×")}`).join(", ");
  const labels = [...new Set(detections.map((each) => each.label))];
  const named = [...labels.slice(0, MOST_LABELS), ...(labels.length > MOST_LABELS ? ["…"] : [])].join(", ");
  return detections.length ? `${counted(detections.length, "object")}: ${named}` : "nothing";
}

// A sentence for each model that did not get all of its crops.
export function shortfalls({ crops_left_out: leftOut = {}, crops_over_max_count: over = {} }) {
  const sentences = (counts, why) =>
    Object.entries(counts).filter(([, count]) => count).map(([model, count]) => `${model}: ${counted(count, "crop")} ${why}.`);
  return [...sentences(leftOut, "left out, to keep the deadline"), ...sentences(over, "beyond max_count")];
}
