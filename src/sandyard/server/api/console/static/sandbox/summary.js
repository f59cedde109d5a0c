// A sandbox in a few words, for the list and for its own page.

import { h } from "../dom.js";
import { cost, duration, moment, number, size, visible, words } from "../format.js";
import { timeLeft } from "../live.js";
import { link } from "../routes.js";
import { badge, chips, empty, facts, prose } from "../widgets.js";

export const hasEnded = (box) => box.cleanup !== "not_started";
export const isUp = (box) => box.usable || box.state === "paused";
export const labelsOf = (box) => Object.entries(box.labels).map((pair) => pair.join("="));

/** An accepted delete is not a confirmed one, so a cleanup that is not is shown. */
export const standing = (box) =>
  h("span.chips", {},
    badge(box.state),
    box.pending && badge(`${box.pending} pending`, "warn"),
    ["pending", "unknown"].includes(box.cleanup) && badge(`cleanup ${box.cleanup}`, "warn"),
  );

export function remaining(box) {
  const until = box.state === "stopped" ? box.retained_until : isUp(box) && box.expires_at;
  return until ? timeLeft(until) : null;
}

function limits({ cpus, memory, disk }) {
  return [cpus && `${number(cpus)} CPUs`, memory && size(memory), disk && `${size(disk)} disk`].filter(Boolean).join(", ") || "none enforced";
}

export const stackLink = (box) => h("a.mono", { href: link(["stacks", box.stack_id]) }, box.stack_id);

export const failureOf = ({ failure }) =>
  failure && h("p.notice.bad", { "data-key": "failure" }, h("strong", {}, `${words(failure.category)}: `), prose(failure.message));

export const summary = (box) => [
  failureOf(box),
  box.stack_id && !hasEnded(box) && h("p.muted", { "data-key": "stack" }, "A service is extended and deleted only with its whole stack, on the stack's page."),
  h("div.card.padded", { "data-key": "facts" }, facts([
    ["Stack", box.stack_id && stackLink(box)],
    ["Service", box.service && visible(box.service)],
    [box.state === "stopped" ? "Files kept for" : "Time left", remaining(box)],
    ["Ended", box.ended_at && `${moment(box.ended_at)}, cleanup ${box.cleanup}`],
    ["Time used", duration(box.usage_seconds)],
    [box.cost && !box.cost.settled ? "Cost so far" : "Cost", cost(box)],
    ["Backend", [box.backend, box.isolation].filter(Boolean).join(" · ") || "none yet"],
    ["From", box.image ?? box.snapshot ?? box.template],
    ["Limits", box.limits && limits(box.limits)],
    ["Network", box.network],
    ["Owner", visible(box.owner)],
    ["Task", box.task_id && visible(box.task_id)],
    ["Created", moment(box.created_at)],
    ["Labels", chips(labelsOf(box))],
  ])),
];

/** In place of what needs it to be usable. */
export function unusable(box, picture, what) {
  const advice = hasEnded(box) ? `Its ${what} went with it.` : `Its ${what} can be seen once it is ${box.ready_at ? "resumed" : "ready"}.`;
  return h("div.card", {}, empty(picture, hasEnded(box) ? "This sandbox has ended" : `This sandbox is ${box.state}`, advice));
}
