// Sends a dropped, pasted or chosen image to a model.

import { showAnswer } from "./answer.js";
import { byId, html, refill } from "./elements.js";
import { ask } from "./feed.js";
import { short } from "./numbers.js";
import { uprightCanvas } from "./upright.js";

// A model's own deadline is meant for camera frames, and a phone's photo would be refused for its decoding alone.
const DEADLINE_MS = 30000;
const UPLOAD_MS = 60000;

const megabytes = (bytes) => `${short(bytes / 2 ** 20)} MB`;

export class Trial {
  #feed;
  #picture = null; // its name and bytes
  #attempts = 0;
  #isWaiting = false;
  #trouble = null;

  constructor(feed) {
    this.#feed = feed;
    byId("model").addEventListener("change", () => this.#picture && this.#send(++this.#attempts));
    byId("file").addEventListener("change", ({ target }) => {
      this.#take(target.files[0]);
      target.value = ""; // so that the same file can be chosen again
    });
    addEventListener("paste", (event) => this.#take(event.clipboardData.files[0]));
    // The whole page takes a drop, since a near miss would replace it with the image.
    for (const kind of ["dragover", "dragleave", "drop"]) {
      addEventListener(kind, (event) => {
        event.preventDefault();
        document.body.classList.toggle("dragging", kind === "dragover");
      });
    }
    addEventListener("drop", ({ dataTransfer }) => {
      const entry = dataTransfer.items[0]?.webkitGetAsEntry();
      if (entry?.isDirectory) this.#refuse(`${entry.name} is a folder. Drop one of its images.`);
      else if (dataTransfer.files.length) this.#take(dataTransfer.files[0]);
      else this.#refuse("That was not a file. Save the image first, then drop it here.");
    });
  }

  offerModels() {
    const { models, pipelines } = this.#feed;
    const names = [...models.filter((model) => model.input_size), ...pipelines].map((each) => each.name);
    const chosen = byId("model").value;
    refill(byId("model"), ...names.map((name) => new Option(name, name)));
    if (names.includes(chosen)) byId("model").value = chosen;
    byId("try").hidden = !names.length;
  }

  // The page's polls find a hung server long before an upload gives up.
  hearOfTrouble(words) {
    this.#trouble = words;
    if (this.#isWaiting) this.#showWaiting();
  }

  #showWaiting() {
    const sending = html("p", "quiet", `Sending ${this.#picture.name}…`);
    refill(byId("answer"), sending, this.#trouble && html("p", "caution bad", this.#trouble));
  }

  #refuse(words) {
    this.#attempts++;
    this.#isWaiting = false;
    byId("frame").hidden = true;
    refill(byId("answer"), html("p", "caution bad", words));
    byId("try").scrollIntoView({ block: "nearest" });
  }

  // Reads the file first: fetch would report a file that it cannot read as a server that does not answer.
  async #take(file) {
    if (!file || !byId("model").value) return;
    const attempt = ++this.#attempts;
    const most = this.#feed.limits.max_body_bytes;
    if (file.size > most) {
      const sizes = `${file.name} is ${megabytes(file.size)}, and the server takes ${megabytes(most)}.`;
      return this.#refuse(`${sizes} Send a smaller image, or raise limits.max_body_mb.`);
    }
    const bytes = await file.arrayBuffer().catch(() => null);
    if (attempt !== this.#attempts) return;
    if (!bytes) return this.#refuse(`${file.name} cannot be read. It has changed, or is a folder. Choose it again.`);
    this.#picture = { name: file.name, blob: new Blob([bytes]) };
    await this.#send(attempt);
  }

  async #send(attempt) {
    const { name, blob } = this.#picture;
    this.#isWaiting = true;
    this.#showWaiting();
    const path = `v1/models/${encodeURIComponent(byId("model").value)}/infer?deadline_ms=${DEADLINE_MS}`;
    const options = { method: "POST", body: blob, patienceMs: UPLOAD_MS + DEADLINE_MS };
    const [answer] = await Promise.allSettled([ask(path, options)]);
    if (attempt !== this.#attempts) return;
    if (answer.reason) return this.#refuse(`${name}: ${answer.reason.message}`);
    this.#isWaiting = false;
    const picture = await uprightCanvas(blob, answer.value.image);
    if (attempt === this.#attempts) showAnswer(answer.value, picture);
  }
}
