// One answer, read from its stream into a record. The record is what is drawn, kept over a reload, and sent back.

import { stream } from "./api.js";
import { createCard, drawCard } from "./card.js";
import { encode } from "./form.js";

const spell = (tokens) => tokens.map(([text]) => text).join("");

export class Answer {
  /** All that the model wrote, markup included. */
  text = "";
  /** Tokens per second after the first step, so the prompt's length has no part in it. NaN after a single step. */
  speed = NaN;
  seconds = NaN;
  /** Tokens whose text has not come as content, reasoning or arguments. It may yet, unless it is markup. */
  #unplaced = [];
  /** The animation frame that will draw the latest tokens, if one is pending. */
  #frame = null;

  /** In a record, a text is a list of [text, source], and `counts` has the number of tokens from each source. */
  static blank(speculation, { model, seed }) {
    const texts = { reasoning: [], content: [], calls: [] };
    return new Answer({ speculation, model, seed, state: "waiting", ...texts, counts: { model: 0 }, figures: {} });
  }

  constructor(record) {
    this.record = record;
    this.card = createCard(record);
  }

  /** `draw` makes each change to the page. */
  async run(path, { fields, verbatim }, signal, draw) {
    const { record } = this;
    const stream_options = { include_usage: true, continuous_usage_stats: true, include_sources: true };
    const body = encode({ ...fields, speculation: record.speculation, stream: true, stream_options }, verbatim);
    const sentMs = performance.now();
    const redraw = () => draw(this, () => this.#enter("running"));
    let first, reason;
    this.#enter("running");
    for await (const { choices: [choice], usage, metrics } of stream(path, body, signal)) {
      signal.throwIfAborted();
      const now = { ms: performance.now(), tokens: usage.completion_tokens };
      const isFirst = !first;
      first ??= now;
      if (choice) {
        this.#append(choice);
        reason = choice.finish_reason;
        this.seconds = (now.ms - sentMs) / 1000;
        this.speed = now.tokens > first.tokens ? (1000 * (now.tokens - first.tokens)) / (now.ms - first.ms) : NaN;
        record.figures.speed = Number.isFinite(this.speed) ? this.speed.toFixed(1) : "–";
        record.figures.first = Math.round(first.ms - sentMs);
      }
      this.#count(now.tokens, metrics);
      // A layout for each token would delay the stream's timing, and take the processor from a local model.
      if (isFirst) redraw();
      else this.#frame ??= requestAnimationFrame(redraw);
    }
    for (const call of record.calls) call.isWhole = reason !== "length" || isJson(spell(call.arguments));
    draw(this, () => this.#enter(reason === "length" ? "length" : "finished"));
  }

  /** Marks the answer as "stopped" or "failed", unless it has ended. */
  abandon(state) {
    if (["waiting", "running"].includes(this.record.state)) this.#enter(state);
  }

  /** The calls that the next turn must answer. One that was cut short is never sent. */
  get calls() {
    return this.record.calls.filter(({ isWhole }) => isWhole);
  }

  /** The answer as a message, followed by the results that were typed under its calls. */
  messages() {
    const { calls, record } = this;
    const message = { role: "assistant", content: spell(record.content) };
    if (record.reasoning.length) message.reasoning_content = spell(record.reasoning);
    for (const { id, name, arguments: tokens } of calls) {
      (message.tool_calls ??= []).push({ id, type: "function", function: { name, arguments: spell(tokens) } });
    }
    return [message, ...calls.map(({ id, result }) => ({ role: "tool", tool_call_id: id, content: result }))];
  }

  #enter(state) {
    cancelAnimationFrame(this.#frame);
    this.#frame = null;
    this.record.state = state;
    drawCard(this.card, this.record);
  }

  #append({ text, delta = { content: text }, sources }) {
    const { counts, reasoning, content, calls } = this.record;
    this.#unplaced.push(...sources);
    for (const { text, source } of sources) {
      this.text += text;
      if (source) counts[source] = (counts[source] ?? 0) + 1;
    }
    this.#place(delta.reasoning_content, reasoning);
    this.#place(delta.content, content);
    for (const { index, id, function: piece } of delta.tool_calls ?? []) {
      if (id) calls.push({ id, name: piece.name, arguments: [], result: "", isWhole: false });
      this.#place(piece.arguments, calls[index].arguments);
    }
  }

  /** Adds `text` to `tokens` with the sources that spell it. Arguments that the server has respelled have none. */
  #place(text, tokens) {
    if (!text) return;
    let skip = this.#unplaced.map((token) => token.text).join("").indexOf(text);
    if (skip < 0) return tokens.push([text, null]);
    for (let left = text.length; left; ) {
      const { text: whole, source } = this.#unplaced.shift();
      const shown = whole.slice(skip, skip + left);
      if (skip + left < whole.length) this.#unplaced.unshift({ text: whole.slice(skip + left), source });
      skip = Math.max(0, skip - whole.length);
      left -= shown.length;
      if (shown) tokens.push([shown, source ?? "model"]);
    }
  }

  /** Until the server's own totals come, each token that was not drafted is taken to end a step. */
  #count(tokens, metrics) {
    const { counts, figures } = this.record;
    for (const [source, { accepted }] of Object.entries(metrics?.draft_sources ?? {})) counts[source] = accepted;
    const { model, ...drafted } = counts;
    counts.model = tokens - Object.values(drafted).reduce((sum, count) => sum + count, 0);
    figures.tokens = tokens;
    figures["per-step"] = (tokens / (metrics?.num_steps ?? Math.max(1, counts.model))).toFixed(2);
  }
}

function isJson(text) {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}
