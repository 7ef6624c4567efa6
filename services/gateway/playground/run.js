// One run: the request that the form describes, streamed once, or with and without speculation.

import { Answer } from "./answer.js";
import { ApiError, keySignal } from "./api.js";
import { identify, refresh } from "./connection.js";
import * as conversation from "./conversation.js";
import { $, $$, say, sayFailure } from "./dom.js";
import { clearFaults, explain, mode, randomWords, readFields } from "./form.js";
import { chosenModel, mayNeedLoading, refreshModels } from "./models.js";
import { drafted, showComparison, showCounts, showOnly } from "./summary.js";

const LOADING_POLL_MS = 400;
const FOLLOWING_PX = 48;
const STOPPED = Symbol("stopped");
let running = null;
let rawAnswer = null;

/** The latest answer of the mode that is chosen. */
export const shownAnswer = () => (mode() === "raw" ? rawAnswer : conversation.latestAnswer());
export const stop = () => running?.abort(STOPPED);

/** Ends the run without a word, and drops the raw answer. */
export function discard() {
  running?.abort();
  rawAnswer = null;
  $("#raw").replaceChildren();
}

export function showPlaceholder() {
  $("#prompt").placeholder = mode() === "raw" ? "Text for the model to continue" : conversation.hint();
}

export async function run(comparing) {
  if (running) return;
  setRunning(new AbortController());
  const signal = AbortSignal.any([running.signal, keySignal()]);
  let answers = [];
  clearFaults();
  // The model may have been unloaded since it was listed, so its state is followed until the answer starts.
  const following = setInterval(() => {
    if (!answers[0]?.text || mayNeedLoading()) refreshModels().catch(() => {}); // The run reports its own failure.
  }, LOADING_POLL_MS);
  try {
    if (!conversation.isOpen()) await identify(signal);
    say($("#verdict"), comparing ? "Running one after the other, with the same seed…" : "Running…");
    const { path, fields, verbatim, accept } = readRequest();
    answers = (comparing ? [true, false] : [true]).map((speculation) => Answer.blank(speculation, fields));
    for (const answer of answers) {
      // With a salt of its own, a run gets no cached prefix and no drafts from the other, or from any before it.
      const cache_salt = comparing ? randomWords(4).join("-") : null;
      await answer.run(path, { fields: { ...fields, cache_salt }, verbatim }, signal, drawing(answers, accept));
    }
    keepInView(answers.at(-1).card, () => {
      if (comparing) showComparison(...answers);
      else say($("#verdict"), drafted(answers[0].record), "result");
    });
  } catch (error) {
    keepInView(answers[0]?.card, () => showEnding(answers, error, signal));
  } finally {
    clearInterval(following);
    conversation.settle();
    showPlaceholder();
    setRunning(null);
    refresh();
  }
}

function readRequest() {
  const { fields, verbatim } = readFields();
  fields.model = chosenModel();
  const [prompt, system] = [$("#prompt").value, $("#system").value];
  if (mode() === "raw") {
    if (!prompt) throw new ApiError("Write one first.", 400, "prompt");
    return { path: "v1/completions", fields: { ...fields, prompt }, verbatim, accept: showRaw };
  }
  const { messages, accept } = conversation.plan(prompt);
  if (system) messages.unshift({ role: "system", content: system });
  return { path: "v1/chat/completions", fields: { ...fields, messages }, verbatim, accept };
}

function showRaw(answers) {
  [rawAnswer] = answers;
  $("#raw").replaceChildren(...answers.map(({ card }) => card));
}

/** Returns the function that draws one answer's updates. */
function drawing(answers, accept) {
  let isFirst = true;
  return (answer, update) => {
    if (isFirst && answer === answers[0]) {
      // The page changes only now, so that a refused request leaves the last answer on it.
      accept(answers);
      showOnly(null);
      $("#request").scrollIntoView({ block: "nearest" });
    }
    const change = () => {
      update();
      showCounts(answers[0].record.counts);
    };
    keepInView(answer.card, change, isFirst);
    isFirst = false;
  };
}

/** Makes a change and then scrolls to the card's end, unless the reader had scrolled away from there. */
function keepInView(card, change, always = false) {
  if (!card?.isConnected) return change();
  const pane = $("#results");
  const edges = () => [card, pane].map((element) => element.getBoundingClientRect());
  let [own, view] = edges();
  const follows = always || (own.bottom > view.top && own.bottom < view.bottom + FOLLOWING_PX);
  change();
  if (!follows) return;
  [own, view] = edges();
  const belowPx = Math.ceil(own.bottom - view.bottom);
  pane.scrollTop += belowPx > 0 ? belowPx : Math.min(0, Math.max(belowPx, own.top - view.top));
}

function showEnding(answers, error, signal) {
  for (const answer of answers) answer.abandon(signal.aborted ? "stopped" : "failed");
  if (answers[0]?.card.isConnected) showCounts(answers[0].record.counts);
  if (!signal.aborted) {
    sayFailure($("#verdict"), error, { text: explain(error), afterOutage: "Connected again." });
    $("#verdict").scrollIntoView({ block: "nearest" });
  } else if (signal.reason === STOPPED) {
    say($("#verdict"), answers[0]?.text ? `Stopped. ${drafted(answers[0].record)}` : "Stopped.");
  }
}

function setRunning(controller) {
  const buttons = [$("#run"), $("#compare"), $("#stop")];
  const hadFocus = buttons.includes(document.activeElement);
  running = controller;
  for (const control of [...buttons, ...$$("[name=mode]")]) control.disabled = !running === (control.id === "stop");
  document.body.toggleAttribute("data-running", Boolean(running));
  if (hadFocus) $(running ? "#stop" : "#run").focus({ preventScroll: true }); // A disabled button would drop the focus.
}
