// Builds and updates elements. A string is always text: nothing here, or elsewhere, parses HTML.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return put(element, children);
}

/** Replaces the children. Those that are false, null or empty are left out. */
export function put(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

/** `tag` may have classes, as in "p.muted.small". */
export function h(tag, attributes, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = fill(document.createElement(name), attributes, children);
  element.classList.add(...classes);
  return element;
}

export const svg = (name, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);

const FOCUSABLE = "a[href], button, input, select, summary, [tabindex]";

function replace(old, fresh) {
  const focusable = (root) => [root, ...root.querySelectorAll("*")].filter((each) => each.matches(FOCUSABLE));
  const index = old.contains(document.activeElement) ? focusable(old).indexOf(document.activeElement) : -1;
  old.replaceWith(fresh);
  focusable(fresh)[index]?.focus({ preventScroll: true });
}

function patch(old, fresh) {
  if (old.ariaBusy || old.isEqualNode(fresh)) return;
  const onlyElements = [old, fresh].every((each) => each.childNodes.length === each.childElementCount);
  const alike = old.cloneNode().isEqualNode(fresh.cloneNode()) && old.childElementCount === fresh.childElementCount;
  if (onlyElements && alike) [...fresh.children].forEach((child, index) => patch(old.children[index], child));
  else replace(old, fresh);
}

/**
 * Like `put`, but keeps what has not changed, and so the focus, a selection and what was typed.
 * Children are matched by `data-key`, or else by position. One that is kept also keeps its listeners.
 */
export function update(parent, ...children) {
  const keyed = (list) => new Map(list.map((child, index) => [child.dataset.key ?? index, child]));
  const [before, after] = [keyed([...parent.children]), keyed(children.flat(Infinity).filter(Boolean))];
  for (const [key, old] of before) if (!after.has(key)) old.remove();
  [...after].forEach(([key, fresh], index) => {
    const child = before.get(key) ?? fresh;
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
    patch(child, fresh);
  });
}
