// Follows one process's output, from its cursor again if the stream is cut.

import { ApiError, at, can, change, lines, open } from "../api.js";
import { action } from "../dialogs.js";
import { h, update } from "../dom.js";
import { commandLine, latency, number, words } from "../format.js";
import { poll } from "../live.js";
import { badge, prose, toneOf } from "../widgets.js";

const MOST = 200_000; // characters, and the page holds the last of them
const ESCAPES = /\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[()][0-9A-B]|[\x00-\x08\x0b\x0c\x0e-\x1f]/g;

export function ending({ status, exit_code: code, signal }) {
  if (code !== null) return badge(`exit ${code}`, code ? "bad" : "good");
  return badge(status === "signalled" ? `signal ${signal}` : words(status), toneOf(status));
}

/** As a terminal would leave it, with no colours: of a line that is drawn over, the last drawing. */
const tidy = (text) => text.replace(ESCAPES, "").split("\n").map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n");

function screen() {
  const element = h("pre.screen", { tabindex: 0, role: "log", "aria-label": "Output", "aria-live": "off" });
  const runs = [];
  let [held, dropped, due] = [0, false, false];

  function paint() {
    const atEnd = element.scrollHeight - element.scrollTop - element.clientHeight < 40;
    const note = dropped && h("span.gap", { "data-key": "gap" }, "Earlier output is not shown; `sandyard process logs` has it.\n");
    update(element, note, runs.map(({ kind, text, key }) => h(`span.${kind}`, { "data-key": key }, tidy(text))));
    if (atEnd) element.scrollTop = element.scrollHeight;
    due = false;
  }

  function write(kind, text) {
    if (runs.at(-1)?.kind !== kind) runs.push({ kind, text: "", key: (runs.at(-1)?.key ?? 0) + 1 });
    runs.at(-1).text += text;
    for (held += text.length; held > MOST || runs.length > 2000; dropped = true) {
      const cut = runs.length > 2000 ? runs[0].text.length : Math.min(held - MOST, runs[0].text.length);
      [runs[0].text, held] = [runs[0].text.slice(cut), held - cut];
      if (!runs[0].text) runs.shift();
    }
    if (!due) due = setTimeout(paint, 40);
  }
  return { element, write };
}

export function output(box, id, signal, onEnd) {
  const route = at`/sandboxes/${box.sandbox_id}/processes/${id}`;
  const [head, foot, { element, write }] = [h("header"), h("footer"), screen()];
  const decoders = { stdout: new TextDecoder(), stderr: new TextDecoder() };
  const kill = action(async () => void (await change("POST", `${route}/kill`)));
  let [cursor, isOver] = [0, false];

  function describe(process) {
    const isRunning = process.status === "running";
    update(head,
      h("code", {}, commandLine(process.command)),
      h("span.muted.small", {}, process.ended_at && latency((Date.parse(process.ended_at) - Date.parse(process.started_at)) / 1000)),
      ending(process),
      isRunning && can("exec") && h("button.danger", { onclick: kill }, "Kill"),
    );
    update(foot, [process.message, ...process.denials.map((each) => each.message)].filter(Boolean).map((text) => h("p", {}, prose(text))));
    element.dataset.empty = isRunning ? "No output yet" : process.stdout_size === 0 && process.stderr_size === 0 ? "No output" : "No output was kept";
  }

  function take(line) {
    const bytes = Uint8Array.from(atob(line.data), (one) => one.charCodeAt(0));
    const missing = line.cursor - bytes.length - cursor;
    if (missing > 0) write("gap", `\n${number(missing)} bytes were not kept\n`);
    write(line.stream, decoders[line.stream].decode(bytes, { stream: true }));
    cursor = line.cursor;
  }

  /** Following a command that its sandbox's end cut short is an error. A plain read of it says how it ended. */
  async function read(follow, signal) {
    for await (const line of lines(await open("GET", `${route}/output`, { query: { cursor, follow, pace: 0 }, signal }))) {
      if (line.type === "error" && follow) return read(false, signal);
      if (line.type === "error") throw new ApiError(line.error);
      if (line.type === "output") take(line);
      if (line.process) (describe(line.process), live.trouble.replaceChildren());
      if (line.type === "end" && (isOver = line.process.status !== "running")) onEnd();
    }
  }

  // A browser has six connections for all its tabs, so a hidden one holds none open.
  const live = poll(signal, async (signal) => isOver || read(!document.hidden, signal), 1000);
  document.addEventListener("visibilitychange", () => document.hidden && live.refresh(), { signal });
  return [live.trouble, h("section.card.output", {}, head, element, foot)];
}
