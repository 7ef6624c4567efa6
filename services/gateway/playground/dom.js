// What the page's modules share.

export const $ = (selector, root = document) => root.querySelector(selector);
export const $$ = (selector, root = document) => [...root.querySelectorAll(selector)];
export const fromTemplate = (selector) => $(selector).content.firstElementChild.cloneNode(true);
export const announce = (name) => document.dispatchEvent(new Event(name));

export function say(element, text, kind = "") {
  element.textContent = text;
  element.dataset.kind = kind;
  delete element.dataset.afterOutage;
}

/** Shows a failure. If an outage caused it, `endOutage` later puts `afterOutage` in its place. */
export function sayFailure(element, error, { text = error.message, afterOutage = "" } = {}) {
  say(element, text, "error");
  if (error.isOutage) element.dataset.afterOutage = afterOutage;
}

export function endOutage(section) {
  for (const element of $$("[data-after-outage]", section)) say(element, element.dataset.afterOutage);
}
