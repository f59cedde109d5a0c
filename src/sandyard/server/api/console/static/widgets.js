// The pieces that several views share.

import { h, put, update } from "./dom.js";
import { capital, visible, words } from "./format.js";
import { icon } from "./icons.js";

const TONES = {
  good: "ready succeeded ok approved confirmed",
  busy: "running requested provisioning",
  warn: "paused pending degraded unknown lost timed_out",
  bad: "failed down denied out_of_memory out_of_disk signalled",
};

export const toneOf = (word) => Object.keys(TONES).find((tone) => TONES[tone].split(" ").includes(word)) ?? "plain";
export const badge = (word, tone = toneOf(word)) => h(`span.badge.${tone}`, {}, words(word));

/** The server's messages put commands between backticks. */
export const prose = (text) => visible(text).split("`").map((part, index) => (index % 2 ? h("code", {}, part) : part));

export function problem(error) {
  const advice = error.code === "OFFLINE" ? "; if it has stopped, run `sandyard console` again" : "";
  return h("p.notice.bad", { role: "alert" }, prose(`${capital(error.message)}${advice}.`));
}

export const heading = (title, about, ...tools) =>
  h("header.heading", {}, h("div", {}, h("h1", {}, title), about && h("p.muted", {}, about)), h("div.tools", {}, tools));

export const empty = (picture, title, advice, command) =>
  h("div.empty", {}, icon(picture), h("h2", {}, title), h("p", {}, prose(advice)), command && h("pre", {}, command));

export const stat = (name, value, note) =>
  h("div.card.stat", {}, h("span.muted", {}, name), h("strong", {}, value), h("span.muted.small", {}, note));

/** Pairs with no value are left out. */
export const facts = (pairs) =>
  h("dl.facts", {}, pairs.filter(([, value]) => value).map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))));

export const chips = (texts) => texts.length > 0 && h("span.chips", {}, texts.map((text) => h("span.chip", { title: text }, visible(text))));

export const field = (name, control) => h("label.field", {}, h("span", {}, name), control);

export function select(name, options, chosen, onchange) {
  const choices = Object.entries(options).map(([value, text]) => h("option", { value, selected: value === chosen }, text));
  return h("select", { "aria-label": name, onchange: (event) => onchange?.(event.target.value) }, choices);
}

/** A column is [title, cell(item), class]. `show(items, instead)` can be called again and again. */
export function table(name, columns, keyOf) {
  const [body, blank] = [h("tbody"), h("div")];
  const titles = columns.map(([title, , kind]) => h("th", { scope: "col", class: kind }, title || h("span.unseen", {}, "Actions")));
  const grid = h("table", { "aria-label": name, hidden: true }, h("thead", {}, h("tr", {}, titles)), body);
  const row = (item) => h("tr", { "data-key": keyOf(item) }, columns.map(([, cell, kind]) => h("td", { class: kind }, cell(item))));

  function show(items, instead) {
    grid.hidden = !items.length;
    update(body, items.map(row));
    update(blank, !items.length && instead);
  }
  return { element: h("div.card.scrolls", {}, grid, blank), show };
}

/** Walks through a list whose every answer names only its next page. `page` is the one to ask for. */
export function pager(onTurn, names = ["Newer", "Older"]) {
  let [trail, next] = [[], null];
  const turn = (step) => () => (step(), (next = null), onTurn());
  const back = h("button", { onclick: turn(() => trail.pop()) }, names[0]);
  const on = h("button", { onclick: turn(() => next && trail.push(next)) }, names[1]);
  const place = h("span.muted");
  const element = h("nav.pager", { "aria-label": "Pages", hidden: true }, place, back, on);
  return {
    element,
    get page() {
      return trail.at(-1);
    },
    reset: () => ([trail, next] = [[], null]),
    show(answer) {
      next = answer.next_page;
      [back.disabled, on.disabled, element.hidden] = [!trail.length, !next, !trail.length && !next];
      put(place, `Page ${trail.length + 1}`);
    },
  };
}
