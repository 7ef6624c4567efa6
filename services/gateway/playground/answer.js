// One answer on the page: its coloured tokens and its figures.

import { stream } from "./api.js";

export class Answer {
  text = "";
  /** Tokens per second after the first step, so the prompt's length has no part in it. NaN after a single step. */
  speed = NaN;
  /** Tokens by source, once the answer is complete. */
  counts = {};
  #card = document.querySelector("#answer").content.firstElementChild.cloneNode(true);

  constructor(speculation) {
    this.speculation = speculation;
    this.#card.id = speculation ? "on" : "off";
    this.#show("title", speculation ? "Speculation on" : "Speculation off");
    this.#show("state", "waiting");
    document.querySelector("#answers").append(this.#card);
  }

  async run(path, body, signal) {
    const stream_options = { include_usage: true, continuous_usage_stats: true, include_sources: true };
    const request = { ...body, speculation: this.speculation, stream: true, stream_options };
    const sentMs = performance.now();
    let first, reason;
    this.#show("state", "running");
    for await (const { choices: [choice], usage, metrics } of stream(path, request, signal)) {
      const now = { ms: performance.now(), tokens: usage.completion_tokens };
      first ??= now;
      if (choice) {
        this.#append(choice.sources);
        reason = choice.finish_reason;
        this.speed = (1000 * (now.tokens - first.tokens)) / (now.ms - first.ms);
        this.#show("speed", Number.isFinite(this.speed) ? this.speed.toFixed(1) : "–");
        this.#show("tokens", now.tokens);
        this.#show("first", Math.round(first.ms - sentMs));
      }
      if (metrics) this.#total(now.tokens, metrics);
    }
    this.#show("state", `${reason === "length" ? "reached max tokens" : "finished"} · seed ${body.seed}`);
    this.#card.classList.add("complete");
  }

  abandon(state) {
    if (!this.#card.classList.contains("complete")) this.#show("state", state);
  }

  #append(sources) {
    for (const { text, source } of sources) {
      const token = document.createElement("span");
      token.textContent = text;
      token.dataset.source = source ?? "model";
      token.title = source ?? "model alone";
      this.#card.querySelector("pre").append(token);
      this.text += text;
    }
  }

  #total(tokens, metrics) {
    this.#show("per-step", (tokens / metrics.num_steps).toFixed(2));
    this.counts = { model: tokens };
    for (const [source, { accepted }] of Object.entries(metrics.draft_sources)) {
      this.counts[source] = accepted;
      this.counts.model -= accepted;
    }
  }

  #show(part, text) {
    this.#card.querySelector(`.${part}`).textContent = text;
  }
}
