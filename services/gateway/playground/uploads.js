// Uploading corpora, one after the other. Each upload has a row with its progress, and then its outcome.

import { ApiError, call, keySignal, putFile } from "./api.js";
import { LEARNED, refreshCorpora, urlOf } from "./corpora.js";
import { $, $$, announce, fromTemplate, say, sayFailure } from "./dom.js";
import { chosenModel } from "./models.js";

/** Any other file goes as plain text, which source code is. The server refuses one that is not. */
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
const MAX_NAME_CHARS = 128;
const form = $("#upload");
const { file: fileInput, name: nameInput, field: fieldInput } = form.elements;
const normal = (name) => name.trim().normalize();
const nameOf = (file) => file?.name.replace(/(?<=.)\.[^.]+?(\.gz)?$/i, "") ?? "";
const refused = (message) => new ApiError(message, 400);
/** For each upload that has not ended, the promise of its end. */
const unfinished = new Map();
let suggestedName = "";

class Upload {
  model = chosenModel();
  file = fileInput.files[0];
  name = normal(nameInput.value);
  field = fieldInput.value.trim();
  #row = fromTemplate("#uploading");
  #status = $("p", this.#row);
  #cancelling = new AbortController();
  #underKey = keySignal();
  #signal = AbortSignal.any([this.#cancelling.signal, this.#underKey]);
  /** The version that the upload replaces, or null. It is undefined until the file is being sent. */
  #replaces;
  #isSent = false;
  #isStale = false;

  /** Sends the file once the `earlier` uploads have ended. It asks and refuses without waiting for them. */
  async run(earlier) {
    $("button", this.#row).ariaLabel = `Cancel the upload of ${this.name}`;
    $("button", this.#row).addEventListener("click", () => this.#cancelling.abort());
    say(this.#status, `${this.name} is waiting its turn.`);
    $("#uploads").append(this.#row);
    this.#row.scrollIntoView({ block: "nearest" });
    try {
      this.#checkName(earlier);
      const own = await this.#askToReplace();
      const aborted = new Promise((resolve) => this.#signal.addEventListener("abort", resolve));
      await Promise.race([Promise.all(earlier.values()), aborted]);
      const { warnings = [] } = await this.#send(own);
      await refreshCorpora();
      const where = this.model === chosenModel() ? "" : ` for ${this.model}`;
      say(this.#status, [`Uploaded ${this.name}${where}.`, ...warnings].join(" "));
    } catch (error) {
      await this.#showFailure(error);
    }
    if (this.#row.contains(document.activeElement)) fileInput.focus({ preventScroll: true });
    this.#row.classList.add(this.#underKey.aborted ? "overtaken" : "ended");
    if (form.contains(document.activeElement)) this.#row.scrollIntoView({ block: "nearest" });
  }

  /** A name is part of the URL, where a blank one or dots would reach another route than the one that refuses them. */
  #checkName(earlier) {
    const { name, model } = this;
    if (/^[. ]*$|\//.test(name) || [...name].length > MAX_NAME_CHARS) {
      throw refused(`Give the corpus a name of 1 to ${MAX_NAME_CHARS} characters, with no slash, and not dots alone.`);
    }
    if (name === LEARNED) throw refused(`The name ${LEARNED} is reserved for --learn; choose another.`);
    if ([...earlier.keys()].some((other) => other.name === name && other.model === model)) {
      throw refused("A corpus of this name is being uploaded. Wait for it, or cancel it.");
    }
  }

  /** Returns the caller's own corpus of this name, if there is one. */
  async #askToReplace() {
    const { name, file } = this;
    const { data, max_upload_bytes: limit } = await call(urlOf(this.model), { signal: this.#signal });
    if (file.size > limit) {
      const [size, most] = [file.size, limit].map((bytes) => bytes.toLocaleString("en"));
      throw refused(`It has ${size} bytes, and the server takes ${most}. Split it, or raise --max-upload-bytes.`);
    }
    const taken = data.find(({ id }) => id === name) ?? data.find(({ id }) => normal(id) === name);
    const question = taken?.read_only
      ? `The operator shares a corpus named ${name}. Hide it behind your own?`
      : `Replace the corpus ${name}?${taken?.shared ? " It stays shared with every tenant." : ""}`;
    if (taken && !confirm(question)) this.#cancelling.abort();
    this.#signal.throwIfAborted();
    return taken?.read_only ? undefined : taken;
  }

  async #send(own) {
    const { name, file } = this;
    await this.#requireUnchanged();
    this.#signal.throwIfAborted();
    const suffixes = file.name.toLowerCase().split(".");
    const headers = {
      ...(suffixes.at(-1) === "gz" && suffixes.pop() ? { "Content-Encoding": "gzip" } : {}),
      "Content-Type": MEDIA_TYPES.get(suffixes.at(-1)) ?? "text/plain",
      ...(own ? { "If-Match": `"${own.version}"` } : { "If-None-Match": "*" }),
    };
    const progress = $("progress", this.#row);
    const onProgress = (share) => {
      this.#isSent = share === 1;
      const text = `${this.#isSent ? "Building" : "Sending"} ${name}…`;
      if (text !== this.#status.textContent) say(this.#status, text);
      if (this.#isSent) progress.removeAttribute("value");
      else progress.value = share;
    };
    onProgress(0);
    this.#replaces = own?.version ?? null;
    // Sharing is kept only if the question above has said so.
    const url = urlOf(this.model, name, { field: this.field, shared: own?.shared && "keep" });
    return putFile(url, file, { headers, signal: this.#signal, onProgress });
  }

  /** A browser refuses to read a file that has changed since it was chosen. */
  async #requireUnchanged() {
    try {
      const reader = this.file.stream().getReader();
      await reader.read();
      await reader.cancel();
    } catch {
      this.#isStale = true;
      throw refused("It has changed on disk. Choose the file again.");
    }
  }

  async #showFailure(error) {
    const { name, file } = this;
    if (this.#signal.aborted && (await this.#wasBuilt())) {
      await refreshCorpora();
      return say(this.#status, `${name} had already been built.`);
    }
    this.#refillForm();
    if (this.#underKey.aborted) {
      const doubt = this.#isSent ? " The server may have built it already." : "";
      return say(this.#status, `The upload of ${file.name} was stopped, because the key changed.${doubt}`, "error");
    }
    if (this.#signal.aborted) return say(this.#status, `Cancelled ${name}.`);
    const afterOutage = `${file.name} was not uploaded.`;
    sayFailure(this.#status, error, { text: `${afterOutage} ${error.message.replace("`field`", "Field")}`, afterOutage });
    if (error.isOutage) announce("outage");
    else refreshCorpora();
  }

  /** The server answers only once its workers have the corpus, so Cancel can come too late. */
  async #wasBuilt() {
    if (this.#replaces === undefined || this.#underKey.aborted) return false;
    const corpus = await call(urlOf(this.model, this.name)).catch(() => null);
    return Boolean(corpus && !corpus.read_only && corpus.version !== this.#replaces);
  }

  /** Lets the user try again, unless the form has been given something else meanwhile. */
  #refillForm() {
    if (fileInput.value || nameInput.value || fieldInput.value) return;
    [nameInput.value, fieldInput.value, suggestedName] = [this.name, this.field, nameOf(this.file)];
    const chosen = new DataTransfer();
    if (!this.#isStale) chosen.items.add(this.file);
    fileInput.files = chosen.files;
  }
}

function removeRows(selector) {
  for (const row of $$(selector, $("#uploads"))) row.remove();
}

fileInput.addEventListener("change", () => {
  if (nameInput.value && nameInput.value !== suggestedName) return;
  nameInput.value = suggestedName = nameOf(fileInput.files[0]);
});

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const upload = new Upload();
  form.reset();
  removeRows(".ended, .overtaken");
  unfinished.set(upload, upload.run(new Map(unfinished)).finally(() => unfinished.delete(upload)));
});

// The row of an upload that a new key has overtaken stays, to say so. It holds nothing from the server.
document.addEventListener("key", () => removeRows(".ended"));
