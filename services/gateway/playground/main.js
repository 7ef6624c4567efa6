// Connects the prompt's controls and the keyboard to the other modules, and starts the page.

import { refresh } from "./connection.js";
import * as conversation from "./conversation.js";
import { $, $$ } from "./dom.js";
import { clearFaults } from "./form.js";
import { discard, run, shownAnswer, showPlaceholder, stop } from "./run.js";
import { showSummary } from "./summary.js";
import "./uploads.js";

function showLatest() {
  clearFaults();
  showPlaceholder();
  showSummary(shownAnswer()?.record);
  $("#results").scrollTop = $("#results").scrollHeight;
}

$("#request").addEventListener("submit", (event) => {
  event.preventDefault();
  run(event.submitter?.id === "compare");
});
$("#stop").addEventListener("click", stop);
$("#forget").addEventListener("click", () => {
  discard();
  conversation.forget();
  $("#prompt").focus();
});
for (const choice of $$("[name=mode]")) choice.addEventListener("change", showLatest);

document.addEventListener("conversation", showLatest);
document.addEventListener("key", () => {
  discard();
  showLatest();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") stop();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    $(event.shiftKey ? "#compare" : "#run").click();
  }
});

showLatest();
refresh();
