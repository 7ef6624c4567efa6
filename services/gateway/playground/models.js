// The choice among the gateway's generating models, and whether the chosen one is loaded.

import { call } from "./api.js";
import { $, say } from "./dom.js";

const STORED = "draftmesh-playground-model";
const STATES = { unloaded: "not loaded", loading: "loading…", unavailable: "unavailable" };
const picker = $("#model-choice");
let cards = [];

/** The name to put in requests. It is undefined until the gateway has listed a model. */
export const chosenModel = () => picker.value || undefined;
export const mayNeedLoading = () => cards.some(({ id, state }) => id === picker.value && state in STATES);

/** Lists the models anew. It sends a "model" event if another is chosen as a result. */
export async function refreshModels() {
  const { data } = await call("v1/models");
  const before = picker.value;
  cards = data.filter(({ task = "generate" }) => task === "generate");
  const names = cards.map(({ id }) => id);
  // A model that is gone for a moment stays chosen, so that no prompt goes to another one unasked.
  if (before && !names.includes(before) && picker.options.length > 1) names.push(before);
  if (JSON.stringify(names) !== JSON.stringify([...picker.options].map(({ value }) => value))) {
    picker.replaceChildren(...names.map((name) => new Option(name, name)));
    const loaded = cards.find(({ state }) => state === "loaded")?.id;
    picker.value = [before, stored(), loaded, names[0]].find((name) => names.includes(name));
  }
  showState();
  if (picker.value !== before) document.dispatchEvent(new CustomEvent("model", { detail: { before } }));
}

function showState() {
  picker.hidden = picker.options.length < 2;
  const card = cards.find(({ id }) => id === picker.value);
  if (!picker.value) return say($("#model"), "No model that generates text is served here.", "error");
  const state = card ? STATES[card.state] : "not served now";
  const text = picker.hidden ? [picker.value, state].filter(Boolean).join(" · ") : (state ?? "loaded");
  say($("#model"), text, !card || card.state === "unavailable" ? "error" : "");
}

function stored() {
  try {
    return sessionStorage.getItem(STORED);
  } catch {
    return null; // Storage is turned off, and the page works without it.
  }
}

picker.addEventListener("change", () => {
  try {
    sessionStorage.setItem(STORED, picker.value);
  } catch {
    // Storage is full or turned off.
  }
  showState();
  document.dispatchEvent(new CustomEvent("model", { detail: { before: true } }));
});
