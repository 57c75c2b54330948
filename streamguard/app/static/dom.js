// DOM helpers. Strings only ever become text nodes, so a file or app name is never parsed as markup.

export const getElement = (id) => document.getElementById(id);

/** Create an element from "tag.class.class". `properties` with a hyphen are attributes. Falsy children are skipped. */
export function createElement(selector, properties = {}, ...children) {
  const [tagName, ...classNames] = selector.split(".");
  const element = document.createElement(tagName);
  element.classList.add(...classNames);
  for (const [name, value] of Object.entries(properties)) {
    if (name.includes("-")) element.setAttribute(name, value);
    else element[name] = value;
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

/** Set the text only if it differs: a screen reader announces every change of a live region. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

const renderedItems = new WeakMap();

/**
 * Make the children of `container` match `items`, without touching the unchanged ones, which may have the focus.
 * An element is created again when `getVersion(item)` changes. `update` is called for every item.
 */
export function syncChildren(container, items, { getKey, getVersion = () => null, create, update = () => {} }) {
  const previous = renderedItems.get(container) ?? new Map();
  const current = new Map();
  for (const item of items) {
    const [key, version] = [getKey(item), getVersion(item)];
    const entry = previous.get(key);
    current.set(key, entry?.version === version ? entry : { version, element: create(item) });
    update(current.get(key).element, item);
  }
  let focusTarget = null;
  for (const [key, { element }] of previous) {
    if (current.get(key)?.element === element) continue;
    if (element.contains(document.activeElement)) focusTarget = current.get(key)?.element ?? container;
    element.remove();
  }
  [...current.values()].forEach(({ element }, index) => {
    if (container.children[index] !== element) container.insertBefore(element, container.children[index] ?? null);
  });
  renderedItems.set(container, current);
  if (focusTarget) {
    focusTarget.tabIndex = -1;
    focusTarget.focus({ preventScroll: true });
  }
}

/** Call `listener` when the letter `key` is pressed without a modifier while `element` is visible. */
export function addShortcut(element, key, listener) {
  document.addEventListener("keydown", (event) => {
    const isModified = event.ctrlKey || event.metaKey || event.altKey || event.repeat;
    const isTyping = event.target.matches("select, input:not([type]), dialog *");
    if (event.key?.toLowerCase() === key && !isModified && !isTyping && element.offsetParent) listener();
  });
}

/** Format as m:ss, or h:mm:ss from one hour. */
export function formatTime(seconds) {
  const total = Math.floor(seconds);
  const [hours, minutes] = [Math.floor(total / 3600), Math.floor(total / 60) % 60];
  const padNumber = (number) => String(number).padStart(2, "0");
  return `${hours ? `${hours}:${padNumber(minutes)}` : minutes}:${padNumber(total % 60)}`;
}

/** The library's messages begin in lower case and have no final period. */
export function formatSentence(message) {
  return message.charAt(0).toUpperCase() + message.slice(1) + (/[.!?]$/.test(message) ? "" : ".");
}
