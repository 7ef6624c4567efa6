// The earlier turns of a conversation. Its latest answer stays among the results until the next one starts.

import { $, fromTemplate } from "./dom.js";
import { remember } from "./form.js";

let messages = [];
let latest = null;

export const awaitsResults = () => Boolean(latest?.message.tool_calls);

/** The conversation so far, with the results that were typed and the new question. */
export function continued(question) {
  const answered = latest ? [latest.message, ...latest.results()] : [];
  return [...messages, ...answered, ...(question ? [{ role: "user", content: question }] : [])];
}

/** Called once the server has accepted `sent`, so that a refused turn leaves everything as it was. */
export function advance(sent, question, answer) {
  if (latest) {
    latest.card.removeAttribute("id");
    for (const result of latest.card.querySelectorAll("textarea")) result.readOnly = true;
    $("#turns").append(latest.card);
  }
  if (question) {
    const turn = fromTemplate("#question");
    turn.textContent = question;
    $("#turns").append(turn);
  }
  [messages, latest] = [sent, answer];
  if ($("#prompt").value === question) $("#prompt").value = "";
  remember();
}

export function forget() {
  [messages, latest] = [[], null];
  $("#turns").replaceChildren();
}
