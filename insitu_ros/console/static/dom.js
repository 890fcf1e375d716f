// DOM updates. Object names are untrusted, so they enter the document only as text, never as HTML.

const TOAST_DURATION_MS = 4500;
let toastTimer;

export const getElement = (id) => document.getElementById(id);
export const cloneTemplate = (id) => getElement(id).content.firstElementChild.cloneNode(true);
export const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

/** Set the text only if it differs, since a screen reader announces every change. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Give `parent` one child per item, in order. Children are reused by key, which preserves focus and hover. */
export function reconcileChildren(parent, items, { getKey, createChild, updateChild }) {
  const itemByKey = new Map(items.map((item) => [String(getKey(item)), item]));
  const childByKey = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  for (const [key, child] of childByKey) {
    if (!itemByKey.has(key)) child.remove();
  }
  [...itemByKey].forEach(([key, item], index) => {
    const child = childByKey.get(key) ?? createChild(item);
    child.dataset.key = key;
    updateChild?.(child, item);
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  });
}

export function showToast(text) {
  const toast = getElement("toast");
  toast.textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => toast.replaceChildren(), TOAST_DURATION_MS);
}
