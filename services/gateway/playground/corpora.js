// The list of corpora, with sharing and deleting.

import { call, keySignal } from "./api.js";
import { $, $$, announce, fromTemplate, say, sayFailure } from "./dom.js";
import { chosenModel } from "./models.js";

/** The corpus that --learn rebuilds every few seconds. It is never uploaded or shared. */
export const LEARNED = "learned";
const [list, note, status] = [$("#corpora"), $("#corpus-note"), $("#corpus-status")];
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const ACTIONS = {
  share: {
    isOffered: ({ id, shared }) => !shared && id !== LEARNED,
    question: ({ id }) => `Share ${id} with every tenant? Whoever drafts from a corpus can learn what it holds.`,
    request: { method: "PATCH", body: '{"shared": true}' },
    outcome: (id) => `Every tenant now drafts from ${id}.`,
  },
  unshare: {
    isOffered: ({ shared }) => shared,
    question: ({ id }) => `Stop sharing ${id}? Every tenant loses it.`,
    request: { method: "PATCH", body: '{"shared": false}' },
    outcome: (id) => `No tenant drafts from ${id} any more.`,
  },
  delete: {
    isOffered: () => true,
    question: ({ id, shared }) => `Delete the corpus ${id}?${shared ? " Every tenant loses it." : ""}`,
    request: { method: "DELETE" },
    outcome: (id) => `Deleted ${id}.`,
  },
};
let listed = "";
let listings = 0;

/** The URL of a model's corpora, or of the one called `name`. */
export function urlOf(model, name, query = {}) {
  const given = new URLSearchParams(Object.entries({ model, ...query }).filter(([, value]) => value));
  return `v1/corpora${name === undefined ? "" : `/${encodeURIComponent(name)}`}${given.size ? `?${given}` : ""}`;
}

export function clearCorpora(reason = "") {
  listings++;
  showList([], reason, "error");
  say(status, "");
}

/** Returns false during an outage. */
export async function refreshCorpora() {
  const [model, own] = [chosenModel(), ++listings];
  try {
    const { data } = await call(urlOf(model));
    if (own === listings) showList(data, data.length ? "" : "None yet. Upload text that the model is likely to repeat.");
    return true;
  } catch (error) {
    if (own === listings) showList([], error.message, "error");
    return !error.isOutage;
  }
}

/** The rows are replaced only if they differ, so that a button keeps the focus. */
function showList(corpora, text, kind) {
  const model = chosenModel();
  if (listed !== (listed = JSON.stringify([model, corpora]))) {
    list.replaceChildren(...corpora.map((corpus) => row(model, corpus)));
  }
  say(note, text, kind);
}

function row(model, corpus) {
  const { id, documents, tokens, read_only, shared, active } = corpus;
  const item = fromTemplate("#corpus");
  const notes = [read_only ? "shared by the operator" : shared && "shared", !active && "not in use"];
  $("bdi", item).textContent = id;
  $("small", item).textContent = [counted(documents, "document"), counted(tokens, "token"), ...notes].filter(Boolean).join(" · ");
  for (const [name, { isOffered, question }] of Object.entries(ACTIONS)) {
    const button = $(`.${name}`, item);
    if (read_only || !isOffered(corpus)) button.remove();
    button.ariaLabel = `${button.textContent} ${id}`;
    button.addEventListener("click", () => confirm(question(corpus)) && act(model, corpus, name, item));
  }
  return item;
}

async function act(model, { id, version }, name, item) {
  const [signal, place] = [keySignal(), [...list.children].indexOf(item)];
  // An action applies to the version that was listed. The learned corpus has a new one after every run.
  const headers = { "Content-Type": "application/json", ...(id === LEARNED ? {} : { "If-Match": `"${version}"` }) };
  const { request, outcome } = ACTIONS[name];
  const failure = await call(urlOf(model, id), { ...request, headers, signal }).then(() => null, (error) => error);
  if (signal.aborted) return;
  await refreshCorpora();
  if (signal.aborted) return;
  if (!failure) say(status, outcome(id));
  else if (failure.status === 412) say(status, `${id} has been changed or deleted elsewhere, so nothing was done.`);
  else sayFailure(status, failure);
  if (failure?.isOutage) announce("outage");
  status.scrollIntoView({ block: "nearest" });
  const next = list.children[place] ?? list.lastElementChild;
  const buttons = next ? $$("button", next).filter(({ offsetParent }) => offsetParent) : [];
  (buttons.at(name === "delete" ? -1 : 0) ?? $("#file")).focus({ preventScroll: true });
}
