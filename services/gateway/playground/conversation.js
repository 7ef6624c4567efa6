// The conversation. What it shows is what it sends, and it lasts until New or until the key changes.

import { Answer } from "./answer.js";
import { ApiError } from "./api.js";
import { $, $$, announce, fromTemplate } from "./dom.js";
import { setPrompt } from "./form.js";
import { load, store } from "./storage.js";

const STORED = "conversation";
/** Each has a `question`, which is empty if the turn sent only results, its `answers`, and its `element`. */
let turns = [];
/** Whose the turns are. It is null until the gateway has accepted a key. */
let owner = null;

export const isOpen = () => owner !== null;
/** Whether a stored conversation waits for its key. */
export const isLocked = () => !isOpen() && Boolean(load(STORED));
export const latestAnswer = () => turns.at(-1)?.answers[0];

/** Shows the stored conversation if it is this owner's, and erases it otherwise. */
export function open(newOwner) {
  if (owner === (owner = newOwner)) return;
  const kept = load(STORED);
  turns = kept?.owner === owner ? kept.turns.map(restoredTurn) : [];
  show();
  announce("conversation");
}

/** A key is typed anew after a reload, so a conversation that has not been opened yet stays stored. */
export function close() {
  if (isOpen()) forget();
  owner = null;
}

export function forget() {
  turns = [];
  store(STORED, null);
  show();
  announce("conversation");
}

/**
 * Returns the messages of the next turn, and `accept`, which adds the turn once the server has taken it. A refused turn
 * thus changes nothing. With neither a question nor results to send, the last turn runs again.
 */
export function plan(typed) {
  const isNew = Boolean(typed.trim() || latestAnswer()?.calls.length);
  if (!isNew && !turns.length) throw new ApiError("Write one first.", 400, "prompt");
  if (isNew) askForResults();
  const earlier = isNew ? turns : turns.slice(0, -1);
  const question = isNew ? typed.trim() && typed : turns.at(-1).question;
  const asked = (text) => (text ? [{ role: "user", content: text }] : []);
  const history = earlier.flatMap((turn) => [...asked(turn.question), ...turn.answers[0].messages()]);
  for (const field of $$("#turns textarea")) field.readOnly = true;
  const accept = (answers) => {
    // Only the answer with speculation goes on in the conversation.
    for (const turn of earlier) turn.answers.splice(1).forEach(({ card }) => card.remove());
    turns = [...earlier, createTurn(question, answers)];
    show();
    if ($("#prompt").value === typed) setPrompt("");
  };
  return { messages: [...history, ...asked(question)], accept };
}

function askForResults() {
  const answer = latestAnswer();
  const missing = answer?.calls.filter(({ result }) => !result.trim()) ?? [];
  if (!missing.length) return;
  const names = missing.map(({ name }) => name).join(", ");
  if (confirm(`No result is typed for ${names}. Send an empty one?`)) return;
  $$(".call textarea", answer.card)[answer.record.calls.indexOf(missing[0])].focus();
  throw new ApiError(`Type the result of ${names} under the call, and run.`, 400);
}

/** Lets the latest results be typed, and stores the conversation. Call it when a run has ended. */
export function settle() {
  const latest = latestAnswer();
  for (const field of $$("#turns textarea")) field.readOnly = !latest.card.contains(field);
  save();
}

/** Says what Run does with an empty prompt. */
export function hint() {
  if (!turns.length) return "Your message";
  return `Your next message, or none to ${latestAnswer().calls.length ? "send only the results" : "run the last turn again"}`;
}

function save() {
  if (!isOpen()) return;
  const stored = turns.map(({ question, answers }) => ({ question, records: answers.map(({ record }) => record) }));
  $("#unkept").hidden = store(STORED, turns.length ? { owner, turns: stored } : null) || !turns.length;
}

function show() {
  $("#locked").hidden = true;
  const elements = turns.map(({ element }) => element);
  for (const element of $$("#turns > *")) if (!elements.includes(element)) element.remove();
  $("#turns").append(...elements.filter(({ isConnected }) => !isConnected));
  settle();
}

function createTurn(question, answers) {
  const element = fromTemplate("#turn");
  $(".question", element).textContent = question;
  $(".answers", element).append(...answers.map(({ card }) => card));
  $(".edit", element).addEventListener("click", editLastTurn);
  return { question, answers, element };
}

function restoredTurn({ question, records }) {
  const answers = records.map((record) => new Answer(record));
  for (const answer of answers) answer.abandon("stopped"); // A reload ends a stream.
  return createTurn(question, answers);
}

/** Takes the last turn back, and puts its question before whatever has been typed since. */
function editLastTurn() {
  const { question } = turns.pop();
  show();
  setPrompt([question, $("#prompt").value].filter(Boolean).join("\n\n"));
  announce("conversation");
  ((!question && $(".turn:last-child .whole textarea")) || $("#prompt")).focus();
}

$("#turns").addEventListener("change", save);
addEventListener("pagehide", save);
