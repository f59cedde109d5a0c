// Asking before an action, and saying how it went.

import { h } from "./dom.js";
import { capital } from "./format.js";
import { prose } from "./widgets.js";

/** An error stays until it is dismissed. */
export function toast(message, isError = false) {
  const dismiss = h("button.quiet", { "aria-label": "Dismiss", onclick: () => note.remove() }, "×");
  const note = h(isError ? "div.toast.bad" : "div.toast", {}, h("span", {}, prose(capital(message))), dismiss);
  const all = document.getElementById("toasts");
  all.replaceChildren(...[...all.children].slice(-2), note);
  if (!isError) setTimeout(() => note.remove(), 5000);
}

/** A listener that runs `work` once at a time, and shows what it returns or throws. */
export const action = (work) => async (event) => {
  const control = event.currentTarget;
  event.preventDefault();
  if (control.ariaBusy) return;
  control.ariaBusy = "true";
  try {
    const said = await work();
    if (said) toast(said);
  } catch (error) {
    toast(error.message, true);
  } finally {
    control.ariaBusy = null;
  }
};

/** Resolves to whether the person agreed. Where it is `grave`, Enter alone does not. */
export function ask(title, body, verb, { grave = false } = {}) {
  const cancel = h("button", { type: "button", autofocus: grave, onclick: () => dialog.close() }, "Cancel");
  const onsubmit = (event) => (event.preventDefault(), dialog.close("yes"));
  const buttons = h("div.tools", {}, cancel, h(grave ? "button.grave" : "button.primary", {}, verb));
  const dialog = h("dialog.card", { "aria-label": title }, h("form", { onsubmit }, h("h2", {}, title), body, buttons));
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => (dialog.remove(), resolve(dialog.returnValue === "yes"))));
}
