// One sandbox: what it is, what can be done to it, and its tabs.

import { at, can, get } from "../api.js";
import { h, put, update } from "../dom.js";
import { capital } from "../format.js";
import { poll } from "../live.js";
import { here, link } from "../routes.js";
import { actions } from "./actions.js";
import { commands } from "./commands.js";
import { network, timeline } from "./events.js";
import { files } from "./files.js";
import { ports } from "./ports.js";
import { hasEnded, standing, summary } from "./summary.js";

// A tab takes the sandbox, the route's query and a signal. It is made again when what the sandbox can do has changed.
const TABS = { commands, timeline, files, ports, network };

export function sandbox({ parts: [, id] }, signal) {
  const [title, tools, about, tabs, panel] = [h("div.title"), h("div.tools"), h("div.stack"), h("nav.tabs", { "aria-label": "Tabs" }), h("div.stack")];
  let box, backends, viewing, shown;

  function showTab() {
    const { parts, query } = here();
    if (!box || parts[1] !== id) return;
    const tab = Object.hasOwn(TABS, parts[2]) ? parts[2] : "commands";
    update(tabs, Object.keys(TABS).map((name) => h("a", { href: link(["sandboxes", id, name]), "aria-current": name === tab && "page" }, capital(name))));
    const hadFocus = panel.contains(document.activeElement);
    viewing?.abort();
    viewing = new AbortController();
    put(panel, TABS[tab](box, query, viewing.signal));
    if (hadFocus) (panel.setAttribute("tabindex", -1), panel.focus({ preventScroll: true }));
  }

  const live = poll(signal, async (signal) => {
    box = await get(at`/sandboxes/${box?.sandbox_id ?? id}`, {}, { signal });
    document.title = `${box.name ?? box.sandbox_id} · Sandyard`;
    update(title, h("h1", {}, box.name ?? box.sandbox_id), standing(box), box.name && h("span.mono.muted.small", {}, box.sandbox_id));
    update(tools, actions(() => box, backends?.find((each) => each.name === box.backend), () => live.refresh()));
    update(about, summary(box));
    const able = JSON.stringify([box.usable || box.state, hasEnded(box), box.network, box.allow, box.deny]);
    if (able !== shown) showTab((shown = able));
  });

  if (can("create") && can("readiness")) {
    get("/backends", {}, { signal }).then(({ items }) => ((backends = items), box && live.refresh()), () => {});
  }
  addEventListener("hashchange", showTab, { signal });
  signal.addEventListener("abort", () => viewing?.abort());
  return [h("a.back", { href: link(["sandboxes"]) }, "← Sandboxes"), h("header.heading", {}, title, tools), live.trouble, about, tabs, panel];
}
