// The request's fields: reading them, explaining their faults, and keeping them over a reload.

import { ApiError } from "./api.js";
import { $ } from "./dom.js";

const samplers = [...$("#samplers").querySelectorAll("input")];
const typed = [...samplers, ...["#prompt", "#system", "#prediction", "#schema", "#tools"].map((id) => $(id))];
const modes = $("#request").elements.mode;
const FIELD_OF_PARAM = { response_format: "schema", messages: "prompt" };
const STORED = "draftmesh-playground";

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
  // The server's advice names the API's fields and llguidance's options, which the page does not have.
  const cause = error.message.replace(/^`\w+` cannot be enforced: /, "").replace(/[.;]?\s[^.;]*(x-guidance|coerce_one_of|lenient|`tool_choice`|--[a-z]).*/s, ".");
  return `${label}: ${cause}`;
}

export function clearFaults() {
  for (const field of typed) field.ariaInvalid = null;
}

/** Saves the fields. Call it after changing one from code. */
export function remember() {
  const prompt = $("#prompt");
  prompt.style.height = "auto";
  prompt.style.height = `${prompt.scrollHeight + prompt.offsetHeight - prompt.clientHeight}px`;
  document.body.dataset.mode = mode();
  const values = Object.fromEntries(typed.map(({ id, name, value }) => [id || name, value]));
  try {
    sessionStorage.setItem(STORED, JSON.stringify({ ...values, mode: mode() }));
  } catch {
    // Storage is full or turned off, and the page works without it.
  }
}

function restore() {
  try {
    const values = JSON.parse(sessionStorage.getItem(STORED));
    for (const field of typed) field.value = values[field.id || field.name] ?? field.value;
    modes.value = values.mode;
  } catch {
    // Nothing is stored.
  }
}

restore();
remember();
for (const field of [...typed, ...modes]) field.addEventListener("input", remember);
