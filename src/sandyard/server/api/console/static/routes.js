// Where the console is, as the part of its URL after #. So Back, reloading and bookmarks work.

// A file's name may hold lone surrogates, which percent-encoding has no way to write.
const encode = (text) =>
  text.replace(/[^/]/gu, (one) => (/\p{Surrogate}/u.test(one) ? `%u${one.charCodeAt(0).toString(16)}` : encodeURIComponent(one)));
const decode = (text) =>
  text.replace(/%u(d[0-9a-f]{3})|(?:%[0-9a-f]{2})+/gi, (run, half) =>
    half ? String.fromCharCode(parseInt(half, 16)) : new URLSearchParams(`_=${run}`).get("_"),
  );

export function link(parts, query = {}) {
  const pairs = Object.entries(query).filter(([, value]) => value).map(([name, value]) => `${name}=${encode(value)}`);
  return `#/${parts.map(encode).join("/")}${pairs.length ? "?" : ""}${pairs.join("&")}`;
}

export function here() {
  const [path, query = ""] = location.hash.replace(/^#\/?/, "").split("?");
  const pairs = query.split("&").map((pair) => pair.split("=").map(decode));
  return { parts: path.split("/").filter(Boolean).map(decode), query: Object.fromEntries(pairs.filter(([name]) => name)) };
}

/** Notes a view's state in the URL, with no new entry in the history. */
export const remember = (query) => history.replaceState(null, "", link(here().parts, query));
