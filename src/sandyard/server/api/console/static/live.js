// Keeps what is shown up to date.

import { now } from "./api.js";
import { h, put, update } from "./dom.js";
import { duration } from "./format.js";
import { problem } from "./widgets.js";

const WHILE_HIDDEN = 30_000;

/**
 * Calls `load(signal)` now and then every `pause` ms, if there is one, until `signal` ends that. Its errors are shown in `trouble`.
 * `refresh` calls it at once, and drops a call that is under way.
 */
export function poll(signal, load, pause = 2000) {
  const trouble = h("div.trouble");
  let timer, turn;
  const stop = () => (clearTimeout(timer), turn?.abort());

  async function refresh() {
    stop();
    if (signal.aborted) return;
    const own = (turn = new AbortController()).signal;
    try {
      await load(own);
      put(trouble);
    } catch (error) {
      if (!own.aborted) update(trouble, problem(error));
    }
    if (!own.aborted && pause) timer = setTimeout(refresh, document.hidden ? WHILE_HIDDEN : pause);
  }

  signal.addEventListener("abort", stop);
  if (pause) document.addEventListener("visibilitychange", () => document.hidden || refresh(), { signal });
  queueMicrotask(refresh);
  return { refresh, trouble };
}

function tick(element) {
  const left = (Date.parse(element.dateTime) - now()) / 1000;
  const isCountdown = element.dataset.tick === "left";
  const text = isCountdown ? duration(left) : left > -5 ? "just now" : `${duration(-left).split(" ")[0]} ago`;
  if (element.textContent !== text) element.textContent = text;
  element.classList.toggle("soon", isCountdown && left < 120);
  return element;
}

const ticking = (kind) => (time) => tick(h("time", { datetime: time, title: time, "data-tick": kind }));
export const [timeLeft, timeAgo] = [ticking("left"), ticking("ago")];

setInterval(() => document.hidden || document.querySelectorAll("[data-tick]").forEach(tick), 1000);
