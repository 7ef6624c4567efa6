// The verdict on the latest run, and the legend with each source's count.

import { $, $$, say } from "./dom.js";

const legend = $$("#legend button");

/** Sums up an answer's record, or shows that there is none. */
export function showSummary(record) {
  say($("#verdict"), record ? drafted(record) : "", "result");
  showCounts(record?.counts);
  showOnly(null);
}

export function drafted({ counts }) {
  const tokens = Object.values(counts).reduce((sum, count) => sum + count);
  return `${tokens - counts.model} of ${tokens} tokens were drafted.`;
}

export function showComparison(on, off) {
  if (on.text !== off.text) {
    const [ours, theirs] = [[...on.text], [...off.text]];
    const index = ours.findIndex((char, i) => char !== theirs[i]);
    return say($("#verdict"), `The texts differ from character ${(index < 0 ? ours.length : index) + 1} on.`, "error");
  }
  const ratio = on.speed / off.speed;
  const [shown, basis] = Number.isFinite(ratio) ? [ratio, ""] : [off.seconds / on.seconds, ", by whole times"];
  say($("#verdict"), `The texts are identical, and speculation ran at ${shown.toFixed(2)}× the speed${basis}.`, "result");
}

export function showCounts(counts) {
  for (const button of legend) button.dataset.count = counts ? (counts[button.dataset.source] ?? 0) : "";
}

/** Dims the tokens of every source but that of the `pressed` button. With null, it dims none. */
export function showOnly(pressed) {
  for (const button of legend) button.ariaPressed = button === pressed;
  $("#results").dataset.only = pressed?.dataset.source ?? "";
}

for (const button of legend) {
  button.addEventListener("click", () => showOnly(button.ariaPressed === "true" ? null : button));
}
