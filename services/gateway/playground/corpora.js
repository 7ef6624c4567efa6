// Listing, uploading and deleting corpora.

import { UNREACHABLE, call, keySignal } from "./api.js";
import { $, fromTemplate, say } from "./dom.js";
import { chosenModel } from "./models.js";

const MEDIA_TYPES = new Map([
  ["jsonl", "application/x-ndjson"],
  ["ndjson", "application/x-ndjson"],
  ["json", "application/json"],
  ["csv", "text/csv"],
  ["tsv", "text/tab-separated-values"],
  ["parquet", "application/vnd.apache.parquet"],
  ["html", "text/html"],
  ["htm", "text/html"],
  ["xhtml", "text/html"],
  ["pdf", "application/pdf"],
  ["docx", "application/vnd.openxmlformats-officedocument.wordprocessingml.document"],
  ["rtf", "application/rtf"],
]);
const form = $("#upload");
const status = $("#corpus-status");
const { file: fileInput, name: nameInput, field: fieldInput } = form.elements;
const normal = (name) => name.trim().normalize();
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
let suggestedName = "";
let listed = "";

/** The URL of a model's corpora, or of the one called `name`. */
function urlOf(model, name, query = {}) {
  const given = Object.entries({ model, ...query }).filter(([, value]) => value);
  return `v1/corpora${name === undefined ? "" : `/${encodeURIComponent(name)}`}?${new URLSearchParams(given)}`.replace(/\?$/, "");
}

export function clearCorpora() {
  listed = "";
  $("#corpora").replaceChildren();
  say(status, "");
}

/** Lists the corpora, and leaves an outcome that is being shown. */
export async function refreshCorpora() {
  const [signal, model] = [keySignal(), chosenModel()];
  try {
    const { data } = await call(urlOf(model), { signal });
    if (model !== chosenModel()) return;
    if (listed !== (listed = JSON.stringify(data))) $("#corpora").replaceChildren(...data.map((each) => row(model, each)));
    if (!status.dataset.outcome || status.textContent === UNREACHABLE || !status.textContent) {
      say(status, data.length ? "" : "None yet. Upload text that the model is likely to repeat.");
      delete status.dataset.outcome;
    }
  } catch (error) {
    if (signal.aborted || model !== chosenModel() || (status.dataset.outcome && status.textContent)) return;
    say(status, error.message, "error");
    delete status.dataset.outcome;
  }
}

/** Makes a change, which returns what to say of it. Whether it works or not, the list may be out of date. */
async function change(action) {
  const signal = keySignal();
  const outcome = await action(signal).then((text) => [text], (error) => [error.message.replace("`field`", "Field"), "error"]);
  await refreshCorpora();
  if (signal.aborted) return;
  say(status, ...outcome);
  status.dataset.outcome = true;
  status.scrollIntoView({ block: "nearest" });
}

function row(model, { id, version, documents, tokens, read_only, shared, active }) {
  const item = fromTemplate("#corpus");
  const notes = [read_only ? "shared by the operator" : shared && "shared with all", !active && "not in use"];
  $("bdi", item).textContent = id;
  $("small", item).textContent = [counted(documents, "document"), counted(tokens, "token"), ...notes].filter(Boolean).join(" · ");
  const button = $("button", item);
  if (read_only) button.remove();
  button.ariaLabel = `Delete ${id}`;
  button.addEventListener("click", async () => {
    if (!confirm(`Delete the corpus ${id}?`)) return;
    const place = [...$("#corpora").querySelectorAll("button")].indexOf(button);
    await change((signal) => remove(model, id, version, signal));
    const left = [...$("#corpora").querySelectorAll("button")];
    (left[place] ?? left.at(-1) ?? fileInput).focus({ preventScroll: true });
  });
  return item;
}

async function remove(model, name, version, signal) {
  try {
    await call(urlOf(model, name), { method: "DELETE", headers: { "If-Match": `"${version}"` }, signal });
  } catch (error) {
    if (error.status !== 412) throw error;
    return `${name} has been changed or deleted elsewhere, so nothing was done.`;
  }
  return `Deleted ${name}.`;
}

async function upload(model, file, name, signal) {
  await requireUnchanged(file);
  const { data } = await call(urlOf(model), { signal });
  const taken = data.find(({ id }) => id === name) ?? data.find(({ id }) => normal(id) === name);
  const question = taken?.read_only
    ? `The operator shares a corpus named ${name}. Hide it behind your own?`
    : `Replace the corpus ${name}?`;
  if (taken && !confirm(question)) return "";
  const suffixes = file.name.toLowerCase().split(".");
  const headers = {
    ...(suffixes.at(-1) === "gz" && suffixes.pop() ? { "Content-Encoding": "gzip" } : {}),
    "Content-Type": MEDIA_TYPES.get(suffixes.at(-1)) ?? "text/plain",
    ...(taken && !taken.read_only ? { "If-Match": `"${taken.version}"` } : { "If-None-Match": "*" }),
  };
  say(status, `Building ${name}…`);
  status.dataset.outcome = true;
  await call(urlOf(model, name, { field: fieldInput.value.trim() }), { method: "PUT", headers, body: file, signal });
  form.reset();
  return `Uploaded ${name}.`;
}

/** A browser refuses to read a file that has changed since it was chosen. */
async function requireUnchanged(file) {
  try {
    await file.stream().getReader().read();
  } catch {
    fileInput.value = "";
    throw new Error(`${file.name} has changed on disk. Choose the file again.`);
  }
}

fileInput.addEventListener("change", () => {
  if (nameInput.value && nameInput.value !== suggestedName) return;
  nameInput.value = suggestedName = fileInput.files[0]?.name.replace(/(?<=.)\.[^.]+?(\.gz)?$/i, "") ?? "";
});

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const button = $("button", form);
  if (button.ariaDisabled) return;
  button.ariaDisabled = true; // A disabled button would drop the focus.
  await change((signal) => upload(chosenModel(), fileInput.files[0], normal(nameInput.value), signal));
  button.ariaDisabled = null;
});

addEventListener("focus", refreshCorpora);
