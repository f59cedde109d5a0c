// A sandbox's commands, a box to run one, and the output of the one that is chosen.

import { at, can, change, get } from "../api.js";
import { action } from "../dialogs.js";
import { h, put, update } from "../dom.js";
import { clock, commandLine } from "../format.js";
import { poll } from "../live.js";
import { link, remember } from "../routes.js";
import { empty, pager } from "../widgets.js";
import { ending, output } from "./output.js";

/** Up and Down go through what was run from it. */
function runner(box, onStarted) {
  const earlier = [];
  let back = 0;
  const input = h("input.mono", { "aria-label": "Command", placeholder: "Run a shell command", required: true, autocomplete: "off", autocapitalize: "off", spellcheck: "false" });
  input.addEventListener("keydown", (event) => {
    const step = { ArrowUp: 1, ArrowDown: -1 }[event.key];
    if (!step || !earlier.length) return;
    event.preventDefault();
    back = Math.min(Math.max(back + step, 0), earlier.length);
    input.value = earlier[back - 1] ?? "";
  });
  const onsubmit = action(async () => {
    const command = input.value;
    const { process_id } = await change("POST", at`/sandboxes/${box.sandbox_id}/processes`, { command });
    earlier.unshift(command);
    if (input.value === command) [input.value, back] = ["", 0];
    onStarted(process_id);
  });
  return h("form.tools.runner", { onsubmit }, input, h("button.primary", {}, "Run"));
}

export function commands(box, query, signal) {
  const mayRun = box.usable && can("exec");
  const [list, pane, blank, pages] = [h("div.commands"), h("div.pane"), h("div"), pager(() => live.refresh())];
  const split = h("div.split", { hidden: true }, h("div.stack", {}, h("div.card", {}, list), pages.element), pane);
  let chosen, following;

  function choose(id) {
    following?.abort();
    [chosen, following] = [id, new AbortController()];
    put(pane, output(box, id, following.signal, () => live.refresh()));
  }
  const pick = (id) => (remember({ process: id }), choose(id), live.refresh());

  const row = ({ process_id: id, ...process }) =>
    h("a.row", { "data-key": id, href: link(["sandboxes", box.sandbox_id, "commands"], { process: id }), "aria-current": id === chosen && "true", onclick: (event) => (event.preventDefault(), pick(id)) },
      h("span.mono", {}, commandLine(process.command).slice(0, 200)),
      h("span.muted.small", {}, ending(process), clock(process.started_at)),
    );

  const live = poll(signal, async (signal) => {
    const found = await get(at`/sandboxes/${box.sandbox_id}/processes`, { newest_first: true, limit: 30, page: pages.page }, { signal });
    if (!chosen && found.items.length) choose(query.process ?? found.items[0].process_id);
    split.hidden = !chosen;
    update(list, found.items.map(row));
    update(blank, !chosen && h("div.card", {}, empty("terminal", "No commands", `What anyone runs in it shows up here, with its output.${mayRun ? " Try `uname -a` above." : ""}`)));
    pages.show(found);
  });
  signal.addEventListener("abort", () => following?.abort());
  return [mayRun && runner(box, (id) => (pages.reset(), pick(id))), live.trouble, split, blank];
}
