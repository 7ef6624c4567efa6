// What the page's modules share.

export const $ = (selector, root = document) => root.querySelector(selector);
export const fromTemplate = (selector) => $(selector).content.firstElementChild.cloneNode(true);

export function say(element, text, kind = "") {
  element.textContent = text;
  element.className = kind;
}
