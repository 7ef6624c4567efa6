// The key, the runs that the form starts, and the legend.

import { Answer } from "./answer.js";
import { ApiError, UNREACHABLE, abortForNewKey, call, keySignal } from "./api.js";
import * as conversation from "./conversation.js";
import { clearCorpora, refreshCorpora } from "./corpora.js";
import { $, say } from "./dom.js";
import { clearFaults, explain, mode, randomWords, readFields } from "./form.js";
import { chosenModel, mayNeedLoading, refreshModels } from "./models.js";

const TYPING_MS = 300;
const RECONNECT_MS = 2000;
const LOADING_POLL_MS = 400;
const INVITATION = $("#verdict").textContent;
const legend = [...$("#legend").children];
let running = null;
let connecting = null;
let keyInUse = "";

async function connect() {
  const signal = keySignal();
  try {
    const [{ tenant }] = await Promise.all([call("v1/stats"), refreshModels().finally(refreshCorpora)]);
    say($("#whose"), !keyInUse ? "" : tenant ? `Key of ${tenant}` : "Key of the operator");
    if ($("#verdict").textContent === UNREACHABLE) say($("#verdict"), "The gateway is back.");
  } catch (error) {
    if (!signal.aborted) say($("#model"), error.message, "error");
  }
}

function connectIn(delayMs) {
  clearTimeout(connecting);
  connecting = setTimeout(connect, delayMs);
}

/** Clears the page at once of everything that the previous key could see. */
function followKey() {
  if (keyInUse === (keyInUse = $("#key").value.trim())) return;
  abortForNewKey();
  clearCorpora();
  clearResults();
  say($("#whose"), "");
  connectIn(TYPING_MS);
}

function clearResults() {
  running?.abort("cleared");
  conversation.forget();
  $("#answers").replaceChildren();
  showCounts({});
  say($("#verdict"), INVITATION);
}

/** The route, the request, and what to do once the server has accepted it. */
function readRequest() {
  const { fields, verbatim } = readFields();
  fields.model = chosenModel();
  const [prompt, system] = [$("#prompt").value, $("#system").value];
  const isTurn = mode() === "conversation";
  if (!prompt && !(isTurn && conversation.awaitsResults())) throw new ApiError("Write one first.", 400, "prompt");
  if (mode() === "raw") return ["v1/completions", { fields: { ...fields, prompt }, verbatim }, conversation.forget];
  const turns = isTurn ? conversation.continued(prompt) : [{ role: "user", content: prompt }];
  const messages = system ? [{ role: "system", content: system }, ...turns] : turns;
  const accepted = isTurn ? (answer) => conversation.advance(turns, prompt, answer) : conversation.forget;
  return ["v1/chat/completions", { fields: { ...fields, messages }, verbatim }, accepted];
}

async function run(comparing) {
  const { signal } = setRunning(new AbortController());
  const answers = (comparing ? [true, false] : [true]).map((speculation) => new Answer(speculation));
  clearFaults();
  say($("#verdict"), comparing ? "Running one after the other, with the same seed…" : "Running…");
  // The model may have been unloaded since it was listed, so its state is followed until the answer starts.
  const following = setInterval(() => (!answers[0].text || mayNeedLoading()) && followModels(), LOADING_POLL_MS);
  try {
    const [path, { fields, verbatim }, accepted] = readRequest();
    const draw = (answer, update) => {
      const isNew = !answers[0].card.isConnected;
      if (isNew) {
        // The last answer is cleared only now, so that a refused request leaves it on the page.
        accepted(answers[0]);
        $("#answers").replaceChildren(...answers.map(({ card }) => card));
        filter(null);
      }
      // The page follows the stream, unless the reader has scrolled away from its end.
      const follows = !answer.text || answer.card.getBoundingClientRect().bottom < innerHeight + 40;
      update();
      showCounts(answers[0].counts);
      const isTall = answer.card.offsetHeight > innerHeight / 2;
      if (follows) answer.card.scrollIntoView({ block: isTall ? "end" : "nearest" });
    };
    for (const answer of answers) {
      // With a salt of its own, a run gets no cached prefix and no drafts from the other, or from any before it.
      const cache_salt = comparing ? randomWords(4).join("-") : null;
      await answer.run(path, { fields: { ...fields, cache_salt }, verbatim }, signal, draw);
    }
    say($("#verdict"), ...(comparing ? compare(...answers) : [summarise(answers[0].counts), "result"]));
  } catch (error) {
    for (const answer of answers) answer.abandon(signal.aborted ? "stopped" : "failed");
    if (!signal.aborted) {
      say($("#verdict"), explain(error), "error");
      $("#verdict").scrollIntoView({ block: "nearest" });
    } else if (signal.reason !== "cleared") {
      say($("#verdict"), `Stopped. ${answers[0].text ? summarise(answers[0].counts) : ""}`.trim());
    }
  } finally {
    clearInterval(following);
    setRunning(null);
    followModels();
    refreshCorpora();
  }
}

/** A failure is left to `connect` and to the run, which report their own. */
function followModels() {
  refreshModels().catch(() => {});
}

function compare(on, off) {
  if (on.text !== off.text) {
    const [ours, theirs] = [[...on.text], [...off.text]];
    const index = ours.findIndex((char, i) => char !== theirs[i]);
    return [`The texts differ from character ${(index < 0 ? ours.length : index) + 1} on.`, "error"];
  }
  const ratio = on.speed / off.speed;
  const [shown, basis] = Number.isFinite(ratio) ? [ratio, ""] : [off.seconds / on.seconds, ", by whole times"];
  return [`The texts are identical, and speculation ran at ${shown.toFixed(2)}× the speed${basis}.`, "result"];
}

function summarise(counts) {
  const tokens = Object.values(counts).reduce((sum, count) => sum + count);
  return `${tokens - counts.model} of ${tokens} tokens were drafted.`;
}

function showCounts(counts) {
  for (const button of legend) button.dataset.count = "model" in counts ? (counts[button.dataset.source] ?? 0) : "";
}

function filter(pressed) {
  for (const button of legend) button.ariaPressed = button === pressed;
  $("#results").dataset.only = pressed?.dataset.source ?? "";
}

function setRunning(controller) {
  const buttons = [$("#run"), $("#compare"), $("#stop")];
  const hadFocus = buttons.includes(document.activeElement);
  running = controller;
  for (const button of buttons) button.disabled = Boolean(running) !== (button.id === "stop");
  if (hadFocus) $(running ? "#stop" : "#run").focus({ preventScroll: true }); // A disabled button would drop the focus.
  return running;
}

$("#key").addEventListener("input", followKey);
$("#access").addEventListener("submit", (event) => {
  event.preventDefault();
  followKey();
  connectIn(0);
});
document.addEventListener("model", ({ detail }) => {
  if (!detail.before) return;
  clearResults();
  clearCorpora();
  refreshCorpora();
});
addEventListener("focus", followModels);
document.addEventListener("unreachable", () => connectIn(RECONNECT_MS));

$("#request").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running) run(event.submitter?.id === "compare");
});
$("#stop").addEventListener("click", () => running?.abort());
$("#forget").addEventListener("click", clearResults);

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    $(event.shiftKey ? "#compare" : "#run").click();
  }
});

for (const button of legend) button.addEventListener("click", () => filter(button.ariaPressed === "true" ? null : button));
filter(null);
keyInUse = $("#key").value.trim();
connect();
