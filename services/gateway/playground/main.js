// The form, the runs that it starts, and the legend.

import { Answer } from "./answer.js";
import { call, useKey } from "./api.js";
import { refreshCorpora } from "./corpora.js";

const $ = (selector) => document.querySelector(selector);
const legend = [...$("#legend").children];
const randomWords = (count) => crypto.getRandomValues(new Uint32Array(count));
let running = null;

function say(element, text, kind = "") {
  element.textContent = text;
  element.className = kind;
}

async function connect() {
  useKey($("#key").value);
  refreshCorpora();
  try {
    say($("#model"), (await call("v1/models")).data[0].id);
  } catch (error) {
    say($("#model"), error.message, "error");
  }
}

function readRequest() {
  const body = { seed: randomWords(1)[0] % 1e6 };
  for (const input of $("#samplers").querySelectorAll("input")) {
    if (input.value) body[input.name] = input.valueAsNumber;
  }
  if ($("#prediction").value) body.prediction = { type: "content", content: $("#prediction").value };
  if ($("#schema").value.trim()) {
    try {
      const schema = JSON.parse($("#schema").value);
      body.response_format = { type: "json_schema", json_schema: { name: "answer", schema } };
    } catch (error) {
      throw new Error(`The JSON schema is not valid JSON: ${error.message}.`);
    }
  }
  const prompt = $("#prompt").value;
  if ($("#request").elements.mode.value === "raw") return ["v1/completions", { ...body, prompt }];
  return ["v1/chat/completions", { ...body, messages: [{ role: "user", content: prompt }] }];
}

async function run(comparing) {
  const { signal } = setRunning(new AbortController());
  $("#answers").replaceChildren();
  showCounts({});
  say($("#verdict"), comparing ? "Running one after the other, with the same seed…" : "Running…");
  const answers = (comparing ? [true, false] : [true]).map((speculation) => new Answer(speculation));
  try {
    const [path, body] = readRequest();
    for (const answer of answers) {
      // With a salt of its own, a run gets no cached prefix and no drafts from the other, or from any before it.
      const cache_salt = comparing ? randomWords(4).join("-") : null;
      await answer.run(path, { ...body, cache_salt }, signal);
      showCounts(answers[0].counts);
    }
    say($("#verdict"), ...(comparing ? compare(...answers) : summarise(answers[0].counts)));
  } catch (error) {
    for (const answer of answers) answer.abandon(signal.aborted ? "stopped" : "failed");
    say($("#verdict"), ...(signal.aborted ? ["Stopped."] : [error.message, "error"]));
  } finally {
    setRunning(null);
  }
}

function compare(on, off) {
  if (on.text !== off.text) {
    const [ours, theirs] = [[...on.text], [...off.text]];
    const index = ours.findIndex((char, i) => char !== theirs[i]);
    return [`The texts differ from character ${(index < 0 ? ours.length : index) + 1} on.`, "error"];
  }
  const ratio = on.speed / off.speed;
  const speed = Number.isFinite(ratio) ? `, and speculation ran at ${ratio.toFixed(2)}× the speed` : "";
  return [`The texts are identical${speed}.`, "result"];
}

function summarise(counts) {
  const tokens = Object.values(counts).reduce((sum, count) => sum + count);
  return [`${tokens - counts.model} of ${tokens} tokens were drafted.`, "result"];
}

function showCounts(counts) {
  for (const button of legend) button.dataset.count = counts[button.dataset.source] ?? "";
}

function setRunning(controller) {
  const buttons = [$("#run"), $("#compare"), $("#stop")];
  const hadFocus = buttons.includes(document.activeElement);
  running = controller;
  for (const button of buttons) button.disabled = Boolean(running) !== (button.id === "stop");
  if (hadFocus) $(running ? "#stop" : "#run").focus({ preventScroll: true }); // A disabled button would drop it.
  return running;
}

$("#access").addEventListener("submit", (event) => {
  event.preventDefault();
  connect();
});

$("#request").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running) run(event.submitter?.id === "compare");
});

$("#stop").addEventListener("click", () => running?.abort());

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    $(event.shiftKey ? "#compare" : "#run").click();
  }
});

for (const button of legend) {
  button.ariaPressed = false;
  button.addEventListener("click", () => {
    const pressed = button.ariaPressed !== "true";
    for (const other of legend) other.ariaPressed = pressed && other === button;
    $("#answers").dataset.only = pressed ? button.dataset.source : "";
  });
}

connect();
