// Extend, stop, resume and delete.

import { at, can, change } from "../api.js";
import { action, ask } from "../dialogs.js";
import { h } from "../dom.js";
import { capital, moment } from "../format.js";
import { field, select } from "../widgets.js";
import { hasEnded, isUp } from "./summary.js";

const nameOf = (box) => box.name ?? box.sandbox_id;

/** Makes a change. If the server says that it costs more, this shows the price and asks. A no gives null. */
export async function spend(path, body) {
  try {
    return await change("POST", path, body);
  } catch (error) {
    if (error.subtype !== "billing_resource") throw error;
    const price = h("p", {}, `${capital(error.details.reason)}.`);
    if (!(await ask("Accept the cost?", price, "Accept", { grave: true }))) return null;
  }
  return change("POST", path, body, { query: { confirm: true } });
}

/** `billed` is the word for what is billed for its time, if it is. */
export async function askToExtend(name, path, billed) {
  const ttl = h("input", { value: "1h", required: true, autofocus: true, onfocus: () => ttl.select() });
  const body = [field("Let it live at least this long from now", ttl), h("p.muted.small", {}, `Such as 30m, 2h or 1h30m.${billed ? ` This ${billed} is billed for its time.` : ""}`)];
  if (!(await ask(`Extend ${name}`, body, "Extend"))) return null;
  const extended = await spend(path, { ttl: ttl.value });
  return extended && `It now lives until ${moment(extended.expires_at)}.`;
}

const extend = (box) => askToExtend(nameOf(box), at`/sandboxes/${box.sandbox_id}/extend`, box.billable && "sandbox");

async function stop(box) {
  if (!(await ask(`Stop ${nameOf(box)}?`, h("p", {}, "Its processes end. Its files are kept, and it can be resumed."), "Stop"))) return null;
  return `It is ${(await change("POST", at`/sandboxes/${box.sandbox_id}/stop`)).state}.`;
}

async function resume(box) {
  const resumed = await spend(at`/sandboxes/${box.sandbox_id}/resume`);
  return resumed && `It is ${resumed.state}.`;
}

async function remove(box) {
  const choices = { later: "Decide later", ...(can("data") && { commit: "Commit it", discard: "Discard it" }) };
  const work = box.mounts.some((mount) => mount.work) && select("Its work in datasets", choices, "later");
  const body = [h("p", {}, "Its processes end and its files are removed. This cannot be undone."), work && field("Its work in datasets", work)];
  if (!(await ask(`Delete ${nameOf(box)}?`, body, "Delete", { grave: true }))) return null;
  const { state, cleanup } = await change("DELETE", at`/sandboxes/${box.sandbox_id}`, null, { query: { work: work ? work.value : null } });
  return `It is ${state}, and its cleanup is ${cleanup}.`;
}

/** The buttons that this key can use on it now. `latest` gives the sandbox, and `backend` is null if it is not known. */
export function actions(latest, backend, onDone) {
  const box = latest();
  const button = (tag, name, work) => h(tag, { "data-key": name, onclick: action(() => work(latest()).finally(onDone)) }, name);
  const haltsStack = box.stack_id && (box.failure || box.expired_by); // then only the whole stack can be resumed
  return can("create") && !hasEnded(box) && [
    isUp(box) && !box.stack_id && button("button", "Extend", extend),
    isUp(box) && backend?.capabilities.stop !== false && button("button", "Stop", stop),
    ["paused", "stopped"].includes(box.state) && !haltsStack && button("button.primary", "Resume", resume),
    !box.stack_id && button("button.danger", "Delete", remove),
  ];
}
