// Numbers in words, and the little arithmetic that the panels share.

export const NONE = "–";

const THREE_DIGITS = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

export const sum = (values) => values.reduce((total, value) => total + value, 0);

export const whole = (value) => WHOLE.format(value);

export function short(value) {
  if (value == null) return NONE;
  return value >= 1000 ? whole(value) : THREE_DIGITS.format(Math.round(value * 100) / 100);
}

// Never rounds to all or to nothing: one late request in a thousand is not "100%".
export function percent(share) {
  if (share > 0 && share < 0.01) return "<1%";
  if (share > 0.99 && share < 1) return `${Math.floor(share * 1000) / 10}%`;
  return `${Math.round(100 * Math.min(1, share))}%`;
}

export function duration(ms) {
  if (ms < 1000) return `${short(ms)} ms`;
  if (ms < 120e3) return `${short(ms / 1e3)} s`;
  if (ms < 7200e3) return `${whole(ms / 60e3)} min`;
  return ms < 172800e3 ? `${whole(ms / 3600e3)} h` : `${whole(ms / 86400e3)} days`;
}

export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

export function median(values) {
  return values.length ? [...values].sort((a, b) => a - b)[Math.floor(values.length / 2)] : null;
}

// The least of 1, 2, 5, 10, 20 and so on that reaches the value.
export function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 5, 10].map((factor) => factor * power).find((step) => step >= value * 0.999);
}

// In the browser's time zone, and with the date unless it is today's.
export function clockTime(epochMs) {
  const then = new Date(epochMs);
  const day = then.toDateString() === new Date().toDateString() ? "" : `${then.toLocaleDateString("sv")} `;
  return day + then.toLocaleTimeString("en-GB");
}
