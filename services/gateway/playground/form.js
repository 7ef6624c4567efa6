// The request's fields: reading them, explaining their faults, and keeping them over a reload.

import { ApiError } from "./api.js";
import { $, $$ } from "./dom.js";
import { load, store } from "./storage.js";

const samplers = $$("#samplers input");
const typed = [...samplers, ...["#prompt", "#system", "#prediction", "#schema", "#tools"].map((id) => $(id))];
const modes = $("#request").elements.mode;
const FIELD_OF_PARAM = { response_format: "schema", messages: "prompt" };
/** Names from the API that the page has no field for. Each is anchored, so that it matches none of the user's text. */
const API_WORDS = /^`\w+` cannot be enforced: |^Invalid request: |, or set `tool_choice`(?=\.$)/g;

export const mode = () => modes.value;
export const randomWords = (count) => crypto.getRandomValues(new Uint32Array(count));

/** The fields but the prompt. `verbatim` holds JSON as it was typed, since parsing would round large numbers. */
export function readFields() {
  const fields = { seed: randomWords(1)[0] % 1e6 };
  for (const input of samplers) {
    if (!input.checkValidity()) throw new ApiError("", 400, input.name);
    if (input.value) fields[input.name] = input.valueAsNumber;
  }
  if ($("#prediction").value) fields.prediction = { type: "content", content: $("#prediction").value };
  const verbatim = {};
  if ($("#schema").value.trim()) verbatim.response_format = responseFormat($("#schema").value);
  if ($("#tools").value.trim() && mode() !== "raw") {
    verbatim.tools = Array.isArray(parse($("#tools").value, "tools")) ? $("#tools").value : `[${$("#tools").value}]`;
  }
  return { fields, verbatim };
}

export function encode(fields, verbatim) {
  const members = Object.entries(verbatim).map(([name, text]) => `,"${name}":${text}`);
  return `${JSON.stringify(fields).slice(0, -1)}${members.join("")}}`;
}

function parse(text, param) {
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new ApiError(`This is not valid JSON: ${error.message}.`, 400, param);
  }
}

/** People paste the schema, or either of the two objects that OpenAI's API wraps it in. */
function responseFormat(text) {
  const value = parse(text, "response_format");
  if (value?.constructor !== Object) throw new ApiError('It takes an object, such as {"type": "object"}.', 400, "schema");
  if (value.type === "json_schema" || value.type === "json_object") return text;
  const isWrapped = value.schema?.constructor === Object && !("type" in value);
  return `{"type":"json_schema","json_schema":${isWrapped ? text : `{"name":"answer","schema":${text}}`}}`;
}

/** Says what went wrong in the page's own words, and marks the field at fault. */
export function explain(error) {
  const field = typed.find(({ id, name }) => (id || name) === (FIELD_OF_PARAM[error.param] ?? error.param));
  if (!field) return error.message;
  field.ariaInvalid = true;
  field.closest("details")?.setAttribute("open", "");
  const label = field.ariaLabel ?? field.closest("label").textContent;
  if (field.dataset.takes && !error.message.includes("context")) return `${label} takes ${field.dataset.takes}.`;
  return `${label}: ${error.message.replace(API_WORDS, "")}`;
}

export function clearFaults() {
  for (const field of typed) field.ariaInvalid = null;
}

export function setPrompt(text) {
  $("#prompt").value = text;
  remember();
}

function remember() {
  const prompt = $("#prompt");
  prompt.style.height = "auto";
  prompt.style.height = `${prompt.scrollHeight + prompt.offsetHeight - prompt.clientHeight}px`;
  document.body.dataset.mode = mode();
  store("form", { ...Object.fromEntries(typed.map(({ id, name, value }) => [id || name, value])), mode: mode() });
}

const kept = load("form") ?? {};
for (const field of typed) field.value = kept[field.id || field.name] ?? field.value;
modes.value = kept.mode;
remember();
for (const field of [...typed, ...modes]) field.addEventListener("input", remember);
