// Keeps the page true to the server: whose the key is, whether the gateway answers, and what it serves.

import { abortForNewKey, call, keySignal, typedKey } from "./api.js";
import * as conversation from "./conversation.js";
import { clearCorpora, refreshCorpora } from "./corpora.js";
import { $, announce, endOutage, say } from "./dom.js";
import { hideModels, isModelReady, refreshModels } from "./models.js";

const TYPING_MS = 300;
const FIRST_RETRY_MS = 1000;
const LONGEST_RETRY_MS = 8000;
const IDLE_MS = 20000;
/** The sections of the page whose server is away. */
const cutOff = new Set();
let retryMs = FIRST_RETRY_MS;
let timer = null;
let refreshes = 0;
let keyInUse = typedKey();

/** Asks whose the key is, and opens that owner's conversation. */
export async function identify(signal = keySignal()) {
  const { tenant } = await call("v1/stats", { signal });
  say($("#whose"), !keyInUse ? "" : tenant ? `Key of ${tenant}` : "Key of the operator");
  document.body.toggleAttribute("data-admin", Boolean(keyInUse && !tenant));
  conversation.open(`${tenant ?? ""}:${tagOf(keyInUse)}`);
}

/** Sixteen bits, which tell a tenant's keys apart after a reload and are too few to recover a key from. */
const tagOf = (key) => [...key].reduce((tag, char) => (tag * 257 + char.charCodeAt(0)) % 65521, 0);

export async function refresh() {
  clearTimeout(timer);
  const [signal, own] = [keySignal(), ++refreshes];
  const failure = await identify().then(refreshModels).then(() => null, (error) => error);
  if (signal.aborted || own !== refreshes) return;
  if (failure) showFailure(failure);
  note($("#work"), !failure && isModelReady());
  note($("aside"), !failure && (await refreshCorpora()));
  if (signal.aborted || own !== refreshes) return;
  // A refused key is not tried again unasked, since each try is a line in the operator's log.
  if (failure?.status === 401) return;
  schedule(cutOff.size ? refresh : watch, cutOff.size ? retryMs : IDLE_MS);
  retryMs = cutOff.size ? Math.min(1.5 * retryMs, LONGEST_RETRY_MS) : FIRST_RETRY_MS;
}

/** Notices a revoked key or a stopped gateway while nobody uses the page. */
function watch() {
  schedule(watch, IDLE_MS);
  const signal = keySignal();
  identify().catch(() => signal.aborted || refresh());
}

/** A hidden tab asks nothing. It refreshes when it is shown. */
function schedule(step, delayMs) {
  clearTimeout(timer);
  timer = setTimeout(() => document.hidden || step(), delayMs);
}

function showFailure(error) {
  hideModels(error.message);
  clearCorpora(error.message);
  $("#locked").hidden = !(error.status === 401 && conversation.isLocked());
  say($("#whose"), "");
}

function note(section, isServed) {
  if (!isServed) cutOff.add(section);
  else if (cutOff.delete(section)) endOutage(section);
}

/** Clears the page at once of everything that the previous key could see. */
function followKey() {
  if (keyInUse === (keyInUse = typedKey())) return;
  abortForNewKey();
  conversation.close();
  clearCorpora();
  say($("#whose"), "");
  announce("key");
  schedule(refresh, TYPING_MS);
}

$("#key").addEventListener("input", followKey);
$("#access").addEventListener("submit", (event) => {
  event.preventDefault();
  followKey();
  refresh();
});
addEventListener("focus", refresh);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
document.addEventListener("outage", refresh);
document.addEventListener("model", () => {
  clearCorpora();
  refresh();
});
