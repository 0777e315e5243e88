// A model's own outputs, each as a picture of its values with their range.

import { html } from "./elements.js";
import { counted } from "./numbers.js";

const MOST_CELLS = 512; // on a side
const DIGITS = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const [BELOW, ABOVE] = [[47, 109, 181], [207, 99, 39]];

export function outputViews(outputs) {
  return Object.entries(outputs).map(([name, { shape, data }]) => {
    const values = [data].flat(Infinity).map((value) => (value === null ? NaN : Number(value)));
    const finite = values.filter(Number.isFinite);
    const [least, most] = [Math.min, Math.max].map((pick) => finite.reduce((a, b) => pick(a, b), finite[0]));
    const grid = arranged(shape, values);
    const facts = [
      finite.length && `from ${DIGITS.format(least)} to ${DIGITS.format(most)}`,
      finite.length < values.length && `${counted(values.length - finite.length, "value")} not finite`,
      grid.words,
    ];
    return html(
      "figure",
      "output",
      html("figcaption", "", html("b", "", name), ` ${shape.join("×")}`),
      finite.length && heatMap(grid),
      html("p", "quiet", `Values ${facts.filter(Boolean).join("; ")}. Blue is below zero and orange above.`),
    );
  });
}

// Maps become their mean. Anything else is read as one row, and wrapped.
function arranged(shape, values) {
  const [rows, columns] = shape.slice(-2);
  if (shape.length < 4 || rows < 2 || columns < 2 || Math.max(rows, columns) > 8 * Math.min(rows, columns)) {
    const across = Math.ceil(2 * Math.sqrt(values.length));
    return { rows: Math.ceil(values.length / across), columns: across, cells: values, words: "shown in order, row by row" };
  }
  const cells = new Float64Array(rows * columns);
  const maps = values.length / cells.length;
  values.forEach((value, index) => (cells[index % cells.length] += value / maps));
  return { rows, columns, cells, words: maps > 1 && `shown as the mean of its ${counted(maps, "map")}` };
}

function heatMap({ rows, columns, cells }) {
  const step = Math.ceil(Math.max(rows, columns) / MOST_CELLS);
  const image = new ImageData(Math.ceil(columns / step), Math.ceil(rows / step));
  const largest = cells.reduce((most, value) => Math.max(most, Math.abs(value) || 0), 0) || 1;
  for (let pixel = 0; pixel < image.width * image.height; pixel++) {
    const value = cells[step * (Math.floor(pixel / image.width) * columns + (pixel % image.width))] || 0;
    image.data.set([...(value < 0 ? BELOW : ABOVE), (255 * Math.abs(value)) / largest], 4 * pixel);
  }
  const canvas = Object.assign(document.createElement("canvas"), { width: image.width, height: image.height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  canvas.style.setProperty("--aspect", image.width / image.height);
  return canvas;
}
