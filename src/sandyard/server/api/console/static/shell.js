// What surrounds every view: the sections, the tenant, the theme and the keys.

import { actAs, can, get, session, signOut } from "./api.js";
import { action, ask } from "./dialogs.js";
import { h, put } from "./dom.js";
import { capital } from "./format.js";
import { icon } from "./icons.js";
import { poll } from "./live.js";
import { link } from "./routes.js";
import { facts, field, select } from "./widgets.js";

const NEEDS = { sandboxes: "read", approvals: "admin", backends: "readiness", quotas: "readiness", usage: "read" };

export const sections = () => Object.keys(NEEDS).filter((name) => can(NEEDS[name]));
export const brand = () => h("span.brand", {}, h("img", { src: "/console/icon.svg", alt: "" }), "Sandyard");

function themes() {
  const root = document.documentElement;
  const choose = (theme) => localStorage.setItem("sandyard.theme", (root.dataset.theme = theme));
  return field("Theme", select("Theme", { auto: "System", light: "Light", dark: "Dark" }, root.dataset.theme, choose));
}

/** Tenants have no list of their own, so these are the ones that have a key or have used anything. */
function tenants(signal, onChange) {
  if (!session.visitor.all_tenants) return field("Tenant", h("strong", {}, session.tenant));
  const chooser = select("Tenant", { [session.tenant]: session.tenant }, session.tenant, (name) => (actAs(name), onChange()));
  const every = (path) => get(path, {}, { signal, everyTenant: true }).then(({ items }) => items, () => []);
  const names = new Set([session.tenant]);
  function offer(more) {
    for (const name of more.filter((name) => !names.has(name) && names.add(name))) {
      chooser.add(h("option", {}, name), [...chooser.options].find((option) => option.value > name));
    }
  }
  offer([session.visitor.tenant]);
  if (can("admin")) every("/keys").then((keys) => offer(keys.map((key) => key.tenant)));
  let asked; // adding up all usage takes a while, so that waits until it may be wanted
  const complete = () => (asked ??= every("/usage").then((rows) => offer(rows.map((row) => row.group.tenant))));
  for (const name of ["pointerenter", "focus"]) chooser.addEventListener(name, complete);
  return field("Tenant", chooser);
}

function pendingCount(signal) {
  const count = h("span.count");
  const { refresh } = poll(signal, async (signal) => {
    const { items, next_page } = await get("/approvals", { limit: 99 }, { signal, everyTenant: true });
    put(count, items.length > 0 && `${items.length}${next_page ? "+" : ""}`);
  }, 10_000);
  addEventListener("approvals", refresh, { signal });
  return count;
}

function showKeys() {
  const keys = [...sections().map((name) => [`g ${name[0]}`, `Go to ${name}`]), ["/", "Search, or type a command"], ["j k", "Next and previous row"]];
  ask("Keyboard", facts(keys.map(([key, what]) => [what, key.split(" ").map((one) => h("kbd", {}, one))])), "Done");
}

function listenForKeys(signal) {
  let last;
  addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || event.target.closest?.("input, select, textarea, dialog")) return;
    const section = last === "g" && sections().find((name) => name[0] === event.key);
    const rows = [...document.querySelectorAll("main a.row")];
    const step = { j: 1, k: -1 }[(last = event.key)];
    if (section) location.hash = link([section]);
    else if (step) rows[Math.max(rows.indexOf(document.activeElement) + step, 0)]?.focus();
    else if (event.key === "/") document.querySelector("main input")?.focus();
    else if (event.key === "?") showKeys();
    else return;
    event.preventDefault();
  }, { signal });
}

export function shell(signal, onTenant) {
  const { owner, role, version } = session.visitor;
  const main = h("main", { tabindex: -1 });
  const item = (name) => h("a", { href: link([name]) }, icon(name), capital(name), name === "approvals" && pendingCount(signal));
  const nav = h("nav", { "aria-label": "Sections" }, sections().map(item));
  const account = h("div.account", {},
    tenants(signal, onTenant),
    themes(),
    h("div.who", {}, h("span", { title: owner }, h("strong", {}, owner), h("span.muted", {}, role)), h("button", { onclick: action(signOut) }, "Sign out")),
    h("button.quiet.small", { onclick: showKeys }, `${version} · Shortcuts `, h("kbd", {}, "?")),
  );
  const menu = h("button.menu", { "aria-expanded": "false", onclick: () => (menu.ariaExpanded = account.classList.toggle("open")) }, "Account");
  listenForKeys(signal);
  return {
    main,
    element: h("div.shell", {}, h("button.skip", { onclick: () => main.focus() }, "Skip to the content"), h("aside", {}, brand(), menu, nav, account), main),
    mark: (section) => [...nav.children].forEach((each) => (each.ariaCurrent = each.hash === link([section]) ? "page" : null)),
  };
}
