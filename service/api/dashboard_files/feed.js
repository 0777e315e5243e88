// Talks to the server, and keeps as much of the past as the page shows.

export const KEPT_SECONDS = 120;
const KEPT_RUNS = 4096;
const PATIENCE_MS = 5000;

let authorization = null; // typed into the page, and kept only as long as the page is

export class KeyRefused extends Error {}

// As a password, since a header cannot hold every character that a key can.
export function useKey(key) {
  authorization = `Basic ${btoa(String.fromCharCode(...new TextEncoder().encode(`:${key}`)))}`;
}

// Relative, so that a proxy may put the server under any path. Without the page's own base, since fetch refuses an
// address with a password in it.
export const address = (path) => new URL(path, location.origin + location.pathname);

// Rejects with words for the user.
export async function ask(path, { patienceMs = PATIENCE_MS, ...options } = {}) {
  // The first header keeps the server from making the browser prompt for a key, which each timeout would close.
  const headers = { "x-requested-with": "abreast", ...(authorization && { authorization }) };
  const signal = AbortSignal.timeout(patienceMs);
  let reply, text;
  try {
    reply = await fetch(address(path), { ...options, headers, signal });
    text = await reply.text();
  } catch {
    const silent = `The server has not answered for ${patienceMs / 1000} s. It may be hung or overloaded.`;
    throw new Error(signal.aborted ? silent : "The server does not answer.");
  }
  if (reply.status === 401) throw new KeyRefused("The key was refused. The server may have a new one.");
  const body = parsed(text);
  if (reply.ok && body) return body;
  throw new Error(body?.error ?? `The answer (status ${reply.status}) is not the server's. A proxy may be in the way.`);
}

function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

// The server tells of each job as its request ends. Those that started together on a device were one run.
function withBatchesJoined(jobs) {
  const runs = new Map();
  for (const job of jobs) {
    const key = `${job.device} ${job.start}`;
    const run = runs.get(key);
    const sums = run && { inputs: run.inputs + job.inputs, held: Math.max(run.held, job.held), late: run.late || job.late };
    runs.set(key, run ? { ...run, ...sums } : job);
  }
  return [...runs.values()];
}

// The names under which a model's runs and replicas are listed: its own, and one for each later segment on a device.
export function partsOf({ name, segments }) {
  const later = segments.flatMap(({ device }, index) => (index && device !== "cpu" ? [`${name} (segment ${index + 1})`] : []));
  return [name, ...later];
}

export class Feed {
  models = [];
  pipelines = [];
  cameras = [];
  mqtt = null;
  runs = [];
  seconds = [];
  contention = null;
  limits = null;
  nowMs = 0;
  knownFromMs = -Infinity; // before this, runs may be missing
  #seen = {};

  // Returns whether the server has started.
  async poll() {
    const news = await ask(`dashboard/news?${new URLSearchParams(this.#seen)}`);
    if (!news.started) return false;
    if (news.seen.server !== this.#seen.server) {
      Object.assign(this, { runs: [], seconds: [], knownFromMs: -Infinity });
      this.#seen = { runs: 0 };
    }
    this.#addRuns(news.runs, news.seen.runs - this.#seen.runs > news.runs.length);
    this.seconds = [...this.seconds, ...news.seconds].filter((each) => each.ended_s > news.now_s - KEPT_SECONDS);
    for (const key of ["models", "pipelines", "cameras", "mqtt", "limits", "contention"]) this[key] = news[key];
    this.nowMs = 1000 * news.now_s;
    this.#seen = news.seen;
    return true;
  }

  lastSeconds(count) {
    return this.seconds.slice(-count);
  }

  #addRuns(rows, someWereMissed) {
    const fresh = rows.map(([model, device, startUs, runUs, heldUs, late, inputs]) => {
      return { model, device, start: startUs / 1000, end: (startUs + runUs) / 1000, held: heldUs / 1000, late, inputs };
    });
    const all = withBatchesJoined(someWereMissed ? fresh : [...this.runs, ...fresh]);
    this.runs = all.slice(-KEPT_RUNS);
    if (someWereMissed || all.length > KEPT_RUNS) this.knownFromMs = this.runs[0].end;
  }
}
