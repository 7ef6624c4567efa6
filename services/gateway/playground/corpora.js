// Listing, uploading and deleting corpora.

import { call } from "./api.js";

const MEDIA_TYPES = new Map([
  ["jsonl", "application/x-ndjson"],
  ["ndjson", "application/x-ndjson"],
  ["json", "application/json"],
]);
const form = document.querySelector("#upload");
const status = document.querySelector("#corpus-status");
const { file: fileInput, name: nameInput } = form.elements;
const pathOf = (name) => `v1/corpora/${encodeURIComponent(name)}`;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** Makes a change, which returns what to say of it, and lists the corpora again. */
export async function refreshCorpora(change = async () => "") {
  status.className = "";
  try {
    const outcome = await change();
    const { data } = await call("v1/corpora");
    document.querySelector("#corpora").replaceChildren(...data.map(row));
    status.textContent = outcome || (data.length ? "" : "None yet. Upload text that the model is likely to repeat.");
  } catch (error) {
    status.className = "error";
    status.textContent = error.message;
  }
}

function row({ id, documents, tokens, read_only }) {
  const item = document.querySelector("#corpus").content.cloneNode(true);
  item.querySelector("bdi").textContent = id;
  item.querySelector("small").textContent = `${counted(documents, "document")} · ${counted(tokens, "token")}`;
  const button = item.querySelector("button");
  button.hidden = read_only;
  button.setAttribute("aria-label", `Delete ${id}`);
  button.addEventListener("click", () => confirm(`Delete the corpus ${id}?`) && refreshCorpora(() => remove(id)));
  return item;
}

async function remove(name) {
  await call(pathOf(name), { method: "DELETE" });
  return `Deleted ${name}.`;
}

async function upload(file, name) {
  const { data } = await call("v1/corpora");
  if (data.some(({ id, read_only }) => id === name && !read_only) && !confirm(`Replace the corpus ${name}?`)) return "";
  const suffixes = file.name.toLowerCase().split(".");
  const encoding = suffixes.at(-1) === "gz" && suffixes.pop() ? { "Content-Encoding": "gzip" } : {};
  const headers = { "Content-Type": MEDIA_TYPES.get(suffixes.at(-1)) ?? "text/plain", ...encoding };
  status.textContent = `Building ${name}…`;
  await call(pathOf(name), { method: "PUT", headers, body: file });
  form.reset();
  return `Uploaded ${name}.`;
}

fileInput.addEventListener("change", () => {
  nameInput.value ||= fileInput.files[0]?.name.split(".")[0] ?? "";
});

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const button = form.querySelector("button");
  button.disabled = true;
  await refreshCorpora(() => upload(fileInput.files[0], nameInput.value));
  button.disabled = false;
});
