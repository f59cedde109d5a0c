// Signs in, and shows the view that the URL names.

import { hasSecret, session, signIn } from "./api.js";
import { put } from "./dom.js";
import { capital } from "./format.js";
import { here, link } from "./routes.js";
import { sandbox } from "./sandbox/page.js";
import { sections, shell } from "./shell.js";
import { approvals } from "./views/approvals.js";
import { backends } from "./views/backends.js";
import { quotas } from "./views/quotas.js";
import { sandboxes } from "./views/sandboxes.js";
import { signInForm } from "./views/sign-in.js";
import { stack } from "./views/stack.js";
import { usage } from "./views/usage.js";

// A view takes the route and a signal that ends its work, and gives its elements.
const VIEWS = { sandboxes, approvals, backends, quotas, usage };

const app = document.getElementById("app");
let frame, signedIn, viewing, shown;

function show() {
  const route = here();
  const section = sections().includes(route.parts[0]) ? route.parts[0] : "sandboxes";
  const id = section === route.parts[0] && section === "sandboxes" && route.parts[1];
  const isStack = route.parts[0] === "stacks" && route.parts[1];
  if (id && id === shown) return; // its page follows the URL by itself
  viewing?.abort();
  [viewing, shown] = [new AbortController(), id];
  document.title = `${capital(section)} · Sandyard`;
  frame.mark(section);
  put(frame.main, (isStack ? stack : id ? sandbox : VIEWS[section])(route, viewing.signal));
  frame.main.focus({ preventScroll: true });
  scrollTo(0, 0);
}

function leave() {
  signedIn?.abort();
  viewing?.abort();
  frame = shown = null;
  document.querySelector("dialog")?.close();
}

function enter() {
  leave();
  signedIn = new AbortController();
  frame = shell(signedIn.signal, () => {
    if (shown || here().parts[0] === "stacks") history.replaceState(null, "", link(["sandboxes"]));
    show();
  });
  put(app, frame.element);
  show();
}

session.onEnd = (error) => {
  leave();
  session.visitor = null;
  document.title = "Sign in · Sandyard";
  put(app, signInForm(error, enter));
  app.querySelector("input").focus();
};

/** The ticket leaves the URL before anything is sent. */
function takeTicket() {
  const ticket = location.hash.match(/^#ticket=(.*)/)?.[1];
  if (ticket !== undefined) history.replaceState(null, "", location.pathname);
  return ticket;
}

async function start(ticket) {
  if (!ticket && !hasSecret()) return session.onEnd();
  try {
    await signIn(ticket && { ticket });
  } catch (error) {
    return session.onEnd(error);
  }
  enter();
}

addEventListener("hashchange", () => {
  const ticket = takeTicket();
  if (ticket) start(ticket);
  else if (frame) show();
});
start(takeTicket());
