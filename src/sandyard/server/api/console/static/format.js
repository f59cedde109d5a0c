// Numbers, times and names, in words.

const [SMALL, LARGE] = [2, 7].map((digits) => new Intl.NumberFormat("en", { maximumSignificantDigits: digits }));

export const number = (value) => (value < 1 ? SMALL : LARGE).format(Number(value));
export const words = (name) => name.replaceAll("_", " ");
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const money = (amount, unit) => `${number(amount < 1 ? amount : Number(amount).toFixed(2))} ${unit}`;

/** In its two largest units. */
export function duration(seconds) {
  const whole = Math.max(Math.round(seconds), 0);
  const parts = [[whole / 86400, "d"], [(whole / 3600) % 24, "h"], [(whole / 60) % 60, "m"], [whole % 60, "s"]];
  const first = parts.findIndex(([count]) => count >= 1);
  const shown = first < 0 ? [] : parts.slice(first, first + 2).filter(([count]) => count >= 1);
  return shown.map(([count, unit]) => Math.floor(count) + unit).join(" ") || "0s";
}

export function latency(seconds) {
  if (seconds == null) return "–";
  if (seconds >= 60) return duration(seconds);
  return seconds < 1 ? `${+(seconds * 1000).toPrecision(seconds < 0.1 ? 2 : 3)}\u00a0ms` : `${+seconds.toFixed(1)} s`;
}

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 4);
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

const DAY = { month: "short", day: "numeric" };
const HOUR = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const formats = [DAY, HOUR, { ...DAY, ...HOUR }, { ...HOUR, second: "2-digit" }];
export const [day, hour, moment, clock] = formats.map((options) => {
  const format = new Intl.DateTimeFormat("en", options);
  return (time) => format.format(new Date(time));
});

/** A missing price is never 0. */
export function cost({ cost: known, billable }) {
  return known ? money(known.amount, known.unit) : billable ? "unknown" : "not billed";
}

/** Shows the characters that could hide or reorder part of a name or a command. */
export const visible = (text) =>
  text.replace(/[^\P{Cc}\n\t]|[\p{Bidi_Control}\p{Surrogate}]/gu, (one) => `\\u${one.charCodeAt(0).toString(16).padStart(4, 0)}`);

const quote = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
export const commandLine = (command) => visible(Array.isArray(command) ? command.map(quote).join(" ") : command);
