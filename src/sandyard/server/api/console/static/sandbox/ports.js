// A sandbox's previews. Each is on a port of its own, and so on another origin than the console.

import { at, can, change, get } from "../api.js";
import { action } from "../dialogs.js";
import { h } from "../dom.js";
import { icon } from "../icons.js";
import { poll, timeLeft } from "../live.js";
import { badge, empty, table } from "../widgets.js";
import { isUp, unusable } from "./summary.js";

/** Its token is in the link, and not on the screen. */
const address = ({ url }) =>
  url ? h("a.row", { href: url, target: "_blank", rel: "noopener noreferrer" }, new URL(url).host, " ", icon("link")) : h("span.muted", {}, "Hidden from this key");

export function ports(box, _, signal) {
  if (!isUp(box)) return unusable(box, "link", "ports");
  const route = at`/sandboxes/${box.sandbox_id}/ports`;
  const close = ({ port }) => action(async () => (await change("DELETE", `${route}/${port}`), live.refresh(), `Port ${port} is closed.`));
  const list = table("Ports", [
    ["Port", ({ port }) => port, "snug"],
    ["Preview", address, "text"],
    ["Access", (each) => (each.public ? badge("public", "warn") : badge("private")), "snug"],
    ["Time left", (each) => timeLeft(each.expires_at), "wide figure snug"],
    can("exec") && ["", (each) => h("button", { "aria-label": `Close port ${each.port}`, onclick: close(each) }, "Close"), "figure snug"],
  ].filter(Boolean), ({ port }) => port);
  const live = poll(signal, async (signal) => {
    list.show((await get(route, {}, { signal })).items, empty("link", "No port is exposed", "An exposed port gets a private link to the server that listens on it inside."));
  }, 5000);

  const port = h("input", { type: "number", min: 1, max: 65535, required: true, "aria-label": "Port", placeholder: "A port inside, such as 8000" });
  const onsubmit = action(async () => {
    await change("POST", route, { port: port.valueAsNumber });
    port.value = "";
    live.refresh();
  });
  return [box.usable && can("exec") && h("form.tools.runner", { onsubmit }, port, h("button.primary", {}, "Expose")), live.trouble, list.element];
}
