// One answer on the page: its coloured tokens, its reasoning and calls, and its figures.

import { stream } from "./api.js";
import { $, fromTemplate } from "./dom.js";
import { encode } from "./form.js";

export class Answer {
  /** All that the model wrote, markup included. */
  text = "";
  /** The answer as a message, which the next turn sends back. */
  message = { role: "assistant", content: "" };
  /** Tokens per second after the first step, so the prompt's length has no part in it. NaN after a single step. */
  speed = NaN;
  seconds = NaN;
  /** The number of tokens that each source has drafted so far. */
  counts = { model: 0 };
  card = fromTemplate("#answer");
  /** Tokens whose text has not come as content, reasoning or arguments. It may yet, unless it is markup. */
  #unplaced = [];

  constructor(speculation) {
    this.speculation = speculation;
    this.card.id = speculation ? "on" : "off";
    this.#show("title", speculation ? "Speculation on" : "Speculation off");
    this.#show("state", "waiting");
  }

  /** `draw` makes each change to the page. */
  async run(path, { fields, verbatim }, signal, draw) {
    const stream_options = { include_usage: true, continuous_usage_stats: true, include_sources: true };
    const body = encode({ ...fields, speculation: this.speculation, stream: true, stream_options }, verbatim);
    const sentMs = performance.now();
    let first, reason;
    this.#show("state", "running");
    for await (const { choices: [choice], usage, metrics } of stream(path, body, signal)) {
      signal.throwIfAborted();
      const now = { ms: performance.now(), tokens: usage.completion_tokens };
      first ??= now;
      draw(this, () => {
        if (choice) {
          this.#append(choice);
          reason = choice.finish_reason;
          this.seconds = (now.ms - sentMs) / 1000;
          this.speed = now.tokens > first.tokens ? (1000 * (now.tokens - first.tokens)) / (now.ms - first.ms) : NaN;
          this.#show("speed", Number.isFinite(this.speed) ? this.speed.toFixed(1) : "–");
          this.#show("first", Math.round(first.ms - sentMs));
        }
        this.#count(now.tokens, metrics);
      });
    }
    this.#show("state", `${reason === "length" ? "reached max tokens" : "finished"} · seed ${fields.seed}`);
    this.card.classList.add("complete");
  }

  abandon(state) {
    if (!this.card.classList.contains("complete")) this.#show("state", state);
  }

  /** The messages that answer its calls, from what was typed under them. */
  results() {
    const typed = this.card.querySelectorAll(".call textarea");
    const calls = this.message.tool_calls ?? [];
    return calls.map(({ id }, index) => ({ role: "tool", tool_call_id: id, content: typed[index].value }));
  }

  #append({ text, delta = { content: text }, sources }) {
    this.#unplaced.push(...sources);
    for (const { text, source } of sources) {
      this.text += text;
      if (source) this.counts[source] = (this.counts[source] ?? 0) + 1;
    }
    if (delta.reasoning_content) {
      $(".reasoning", this.card).hidden = false;
      this.message.reasoning_content = (this.message.reasoning_content ?? "") + delta.reasoning_content;
      this.#place(delta.reasoning_content, $(".reasoning .text", this.card));
    }
    this.message.content += delta.content ?? "";
    this.#place(delta.content ?? "", $("pre", this.card));
    for (const { index, id, function: piece } of delta.tool_calls ?? []) {
      if (id) this.#openCall(id, piece.name);
      this.message.tool_calls[index].function.arguments += piece.arguments ?? "";
      this.#place(piece.arguments ?? "", this.card.querySelectorAll(".call .text")[index]);
    }
  }

  #openCall(id, name) {
    (this.message.tool_calls ??= []).push({ id, type: "function", function: { name, arguments: "" } });
    const call = fromTemplate("#call");
    $("code", call).textContent = name;
    $("textarea", call).ariaLabel = `Result of ${name}`;
    this.card.append(call);
  }

  /** Shows `text` in the colours of the tokens that spell it. Arguments that the server has respelled stay plain. */
  #place(text, element) {
    if (!text) return;
    let skip = this.#unplaced.map((token) => token.text).join("").indexOf(text);
    if (skip < 0) return element.append(text);
    for (let left = text.length; left; ) {
      const { text: whole, source } = this.#unplaced.shift();
      const shown = whole.slice(skip, skip + left);
      if (skip + left < whole.length) this.#unplaced.unshift({ text: whole.slice(skip + left), source });
      skip = Math.max(0, skip - whole.length);
      left -= shown.length;
      if (!shown) continue;
      const token = document.createElement("span");
      token.textContent = shown;
      token.dataset.source = source ?? "model";
      token.title = source ?? "model alone";
      element.append(token);
    }
  }

  /** Until the server's own totals come, each token that was not drafted is taken to end a step. */
  #count(tokens, metrics) {
    for (const [source, { accepted }] of Object.entries(metrics?.draft_sources ?? {})) this.counts[source] = accepted;
    const { model, ...drafted } = this.counts;
    this.counts.model = tokens - Object.values(drafted).reduce((sum, count) => sum + count, 0);
    this.#show("tokens", tokens);
    this.#show("per-step", (tokens / (metrics?.num_steps ?? Math.max(1, this.counts.model))).toFixed(2));
  }

  #show(part, text) {
    $(`.${part}`, this.card).textContent = text;
  }
}
