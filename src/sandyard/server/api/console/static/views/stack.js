// One stack: its services, and the changes that only the whole of it can have.

import { at, can, change, get } from "../api.js";
import { action, ask } from "../dialogs.js";
import { h, update } from "../dom.js";
import { capital, cost, moment, visible } from "../format.js";
import { poll, timeLeft } from "../live.js";
import { link } from "../routes.js";
import { askToExtend, spend } from "../sandbox/actions.js";
import { failureOf, hasEnded, isUp, standing } from "../sandbox/summary.js";
import { chips, facts, table } from "../widgets.js";

const nameOf = (stack) => stack.name ?? stack.stack_id;
const boxesOf = (stack) => Object.values(stack.services).map((each) => each.sandbox);
const isBilled = (stack) => boxesOf(stack).some((box) => box.billable);

const COLUMNS = [
  ["Service", ({ sandbox }) => [
    h("a.row", { href: link(["sandboxes", sandbox.sandbox_id]) }, visible(sandbox.service)),
    h("div.mono.muted.small", {}, sandbox.sandbox_id),
  ], "name"],
  ["State", ({ sandbox }) => standing(sandbox)],
  ["Addresses", ({ addresses }) => chips(Object.entries(addresses).map((pair) => pair.join(": "))) || h("span.muted", {}, "none")],
  ["Ports", ({ ports }) => chips(ports.map(({ published, target }) => (published ? `${published} → ${target}` : `${target}`))), "wide"],
  ["Image", ({ sandbox }) => visible(sandbox.image ?? ""), "wide clipped"],
];

const extend = (stack) => askToExtend(nameOf(stack), at`/stacks/${stack.stack_id}/extend`, isBilled(stack) && "stack");

async function stop(stack) {
  const body = h("p", {}, "The processes of all its services end. Their files and the stack's volumes are kept, and it can be resumed.");
  if (!(await ask(`Stop the stack ${nameOf(stack)}?`, body, "Stop"))) return null;
  return `The stack is ${(await change("POST", at`/stacks/${stack.stack_id}/stop`)).state}.`;
}

async function resume(stack) {
  const resumed = await spend(at`/stacks/${stack.stack_id}/resume`, {});
  return resumed && `The stack is ${resumed.state}.`;
}

async function remove(stack) {
  const names = visible(Object.keys(stack.services).join(", "));
  const body = h("p", {}, `All its services end: ${names}. Their files and the stack's own volumes are removed. This cannot be undone.`);
  if (!(await ask(`Delete the stack ${nameOf(stack)}?`, body, "Delete", { grave: true }))) return null;
  const { state, cleanup } = await change("DELETE", at`/stacks/${stack.stack_id}`);
  return `The stack is ${state}, and its cleanup is ${cleanup}.`;
}

export function stack({ parts: [, id] }, signal) {
  const [title, tools, about] = [h("div.title"), h("div.tools"), h("div.stack")];
  const services = table("Services", COLUMNS, (each) => each.sandbox.sandbox_id);
  let latest;
  const button = (tag, name, work) => h(tag, { "data-key": name, onclick: action(() => work(latest).finally(live.refresh)) }, name);

  const live = poll(signal, async (signal) => {
    latest = await get(at`/stacks/${latest?.stack_id ?? id}`, {}, { signal });
    const isSettled = ["ready", "stopped"].includes(latest.state);
    const isLive = isSettled && boxesOf(latest).some(isUp);
    document.title = `${nameOf(latest)} · Sandyard`;
    update(title, h("h1", {}, `Stack ${nameOf(latest)}`), standing(latest), latest.name && h("span.mono.muted.small", {}, latest.stack_id));
    update(tools, can("create") && !hasEnded(latest) && [
      isLive && button("button", "Extend stack", extend),
      isLive && button("button", "Stop stack", stop),
      isSettled && boxesOf(latest).some((box) => box.state === "stopped") && button("button.primary", "Resume stack", resume),
      button("button.danger", "Delete stack", remove),
    ]);
    update(about, failureOf(latest), h("div.card.padded", { "data-key": "facts" }, facts([
      ["Time left", isLive && latest.expires_at && timeLeft(latest.expires_at)],
      ["Cleanup", hasEnded(latest) && capital(latest.cleanup)],
      [latest.cost && !latest.cost.settled ? "Cost so far" : "Cost", cost({ ...latest, billable: isBilled(latest) })],
      ["Backend", latest.backend ?? "none yet"],
      ["Created", moment(latest.created_at)],
    ])));
    services.show(Object.values(latest.services));
  });
  return [h("a.back", { href: link(["sandboxes"]) }, "← Sandboxes"), h("header.heading", {}, title, tools), live.trouble, about, services.element];
}
