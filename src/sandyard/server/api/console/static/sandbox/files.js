// Browses a sandbox's folders. A file is shown as plain text or saved, and never handed to the browser to render.

import { ApiError, at, get, open } from "../api.js";
import { action } from "../dialogs.js";
import { h, put } from "../dom.js";
import { moment, number, size, visible } from "../format.js";
import { icon } from "../icons.js";
import { poll } from "../live.js";
import { link } from "../routes.js";
import { empty, problem, table } from "../widgets.js";
import { unusable } from "./summary.js";

const [MOST_ENTRIES, MOST_SHOWN, MOST_SAVED] = [1000, 256 * 1024, 512 * 1024 ** 2];

/** At most `most` bytes and a little more, since a file's stated size may be a lie. */
async function read(box, path, most, signal) {
  const reader = (await open("GET", at`/sandboxes/${box.sandbox_id}/files/content`, { query: { path }, signal })).body.getReader();
  const pieces = [];
  for (let total = 0, piece; total <= most && !(piece = await reader.read()).done; total += piece.value.length) pieces.push(piece.value);
  await reader.cancel();
  return new Blob(pieces, { type: "application/octet-stream" });
}

function saver(box, path, stated, text) {
  const name = visible(path.split("/").at(-1));
  const onclick = action(async () => {
    const blob = stated > MOST_SAVED ? null : await read(box, path, MOST_SAVED);
    if (!blob || blob.size > MOST_SAVED) throw new ApiError({ message: `the limit here is ${size(MOST_SAVED)}; use \`sandyard files download\`` });
    const href = URL.createObjectURL(blob);
    h("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 30_000);
  });
  return h(text ? "button" : "button.quiet", { "aria-label": `Download ${name}`, title: "Download", onclick }, icon("download"), text);
}

const linkTo = (box, path, file) => link(["sandboxes", box.sandbox_id, "files"], { path, file: file && "1" });

function crumbs(box, path) {
  const names = path.split("/").filter(Boolean);
  const crumb = (name, index) => h("a", { href: linkTo(box, `/${names.slice(0, index).join("/")}`) }, visible(name));
  return h("nav.crumbs.mono", { "aria-label": "Path" }, ["/", ...names].map((name, index) => (index < names.length ? crumb(name, index) : h("strong", {}, visible(name)))));
}

function viewer(box, path, signal) {
  const body = h("div");
  read(box, path, MOST_SHOWN, signal).then(async (blob) => {
    const text = await blob.slice(0, MOST_SHOWN).text();
    if (text.includes("\0")) return put(body, h("div.card", {}, empty("file", "This is not text", "Download it to open it.")));
    const more = blob.size > MOST_SHOWN && h("footer", {}, h("p", {}, `This is its first ${size(MOST_SHOWN)}. Download it for the rest.`));
    put(body, h("div.card.output", {}, h("pre.screen", { tabindex: 0, "aria-label": "Contents", "data-empty": "It is empty" }, text), more));
  }).catch((error) => put(body, problem(error)));
  return [h("header.heading", {}, crumbs(box, path), saver(box, path, 0, "Download")), body];
}

function folder(box, path, signal) {
  const pathOf = (entry) => `${path.replace(/\/$/, "")}/${entry.name}`;
  const name = (entry) => [
    icon({ directory: "folder", symlink: "link" }[entry.type] ?? "file"),
    entry.type === "other" ? visible(entry.name) : h("a.row", { href: linkTo(box, pathOf(entry), entry.type === "file") }, visible(entry.name)),
    entry.target && h("span.muted", {}, ` → ${visible(entry.target)}`),
  ];
  const list = table("Files", [
    ["Name", name, "text entry"],
    ["Size", (entry) => entry.type === "file" && size(entry.size), "figure snug"],
    ["Mode", (entry) => (entry.mode & 0o7777).toString(8), "wide figure snug mono muted"],
    ["Changed", (entry) => moment(entry.modified_at), "wide figure snug muted"],
    ["", (entry) => entry.type === "file" && saver(box, pathOf(entry), entry.size), "figure snug"],
  ], (entry) => entry.name);
  const more = h("div");

  const live = poll(signal, async (signal) => {
    const { items } = await get(at`/sandboxes/${box.sandbox_id}/files/list`, { path, limit: MOST_ENTRIES + 1 }, { signal }).catch((error) => {
      if (error.subtype === "not_a_folder") location.replace(linkTo(box, path, true)); // a link to a file
      throw error;
    });
    items.sort((a, b) => (b.type === "directory") - (a.type === "directory") || a.name.localeCompare(b.name));
    list.show(items.slice(0, MOST_ENTRIES), empty("folder", "This folder is empty", "Files that commands write, or that `sandyard files upload` sends, show up here."));
    put(more, items.length > MOST_ENTRIES && h("p.notice", {}, `Only ${number(MOST_ENTRIES)} entries are shown. `, h("code", {}, "sandyard files list"), " has all."));
  }, null); // only when asked: a look at its files counts as use, and would keep an idle sandbox alive
  return [h("header.heading", {}, crumbs(box, path), h("button", { onclick: live.refresh }, "Refresh")), live.trouble, list.element, more];
}

export function files(box, query, signal) {
  if (!box.usable) return unusable(box, "folder", "files");
  return (query.file ? viewer : folder)(box, query.path ?? box.workdir ?? "/", signal);
}
