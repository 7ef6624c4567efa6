// An answer's record on the page: its coloured tokens, its reasoning and calls, and its figures.

import { $, $$, fromTemplate } from "./dom.js";

export function createCard(record) {
  const card = fromTemplate("#answer");
  card.classList.add(record.speculation ? "on" : "off");
  $(".title", card).textContent = record.speculation ? "Speculation on" : "Speculation off";
  $(".model", card).textContent = record.model ?? "";
  $(".seed", card).textContent = `seed ${record.seed}`;
  drawCard(card, record);
  return card;
}

/** Adds what the record has gained since the last call. */
export function drawCard(card, record) {
  card.dataset.state = record.state;
  $(".state", card).textContent = record.state === "length" ? "reached max tokens" : record.state;
  for (const [name, value] of Object.entries(record.figures)) $(`.${name}`, card).textContent = value;
  $(".reasoning", card).hidden = !record.reasoning.length;
  drawTokens($(".reasoning .text", card), record.reasoning);
  drawTokens($("pre", card), record.content);
  const shown = $$(".call", card);
  for (const [index, call] of record.calls.entries()) {
    const element = shown[index] ?? $(".calls", card).appendChild(createCall(call));
    element.classList.toggle("whole", call.isWhole);
    drawTokens($(".text", element), call.arguments);
  }
}

function createCall(call) {
  const element = fromTemplate("#call");
  const result = $("textarea", element);
  $("code", element).textContent = call.name;
  result.ariaLabel = `Result of ${call.name}`;
  result.value = call.result;
  result.addEventListener("input", () => (call.result = result.value));
  return element;
}

function drawTokens(element, tokens) {
  for (const [text, source] of tokens.slice(element.childNodes.length)) {
    if (!source) {
      element.append(text);
      continue;
    }
    const token = element.appendChild(document.createElement("span"));
    token.textContent = text;
    token.dataset.source = source;
    token.title = source === "model" ? "model alone" : source;
  }
}
