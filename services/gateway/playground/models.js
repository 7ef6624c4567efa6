// The choice among the gateway's generating models, and whether the chosen one is loaded.

import { call } from "./api.js";
import { $, announce, say } from "./dom.js";
import { load, store } from "./storage.js";

const STATES = { unloaded: "not loaded", loading: "loading…", unavailable: "unavailable" };
const picker = $("#model-choice");
let cards = [];

const chosenCard = () => cards.find(({ id }) => id === picker.value);

/** The name to put in requests. It is undefined until the gateway has listed a model. */
export const chosenModel = () => picker.value || undefined;
export const mayNeedLoading = () => chosenCard()?.state in STATES;
/** Whether a request would be answered, if only after loading the model. */
export const isModelReady = () => ["loaded", "unloaded"].includes(chosenCard()?.state);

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
    picker.value = [before, load("model"), loaded, names[0]].find((name) => names.includes(name));
  }
  showState();
}

/** Shows why there is no list of models. The choice is kept for when there is one again. */
export function hideModels(reason) {
  picker.hidden = true;
  say($("#model"), reason, "error");
}

function showState() {
  picker.hidden = picker.options.length < 2;
  const card = chosenCard();
  if (!picker.value) return say($("#model"), "No model that generates text is served here.", "error");
  const state = card ? STATES[card.state] : "not served now";
  const text = picker.hidden ? [picker.value, state].filter(Boolean).join(" · ") : (state ?? "loaded");
  say($("#model"), text, !card || card.state === "unavailable" ? "error" : "");
}

picker.addEventListener("change", () => {
  store("model", picker.value);
  showState();
  announce("model");
});
