// A node's status as lines of [tone, text].

import { sentence } from "./elements.js";

const BEFORE_A_RUN = {
  attention: "After a sampler has run, this shows which kernels it used.",
  compile: "After a sampler has run, this shows what was compiled.",
  compare: "Run the workflow to see the comparison.",
};

export function linesFor(kind, { progress, total }) {
  if (progress) return [["main", sentence(progress)]];
  if (!total) return [["muted", BEFORE_A_RUN[kind]]];
  if (kind === "compare") return compare(total);
  // A status that an earlier version has stored lacks these two.
  const { verdicts = [], steppedAside = [] } = total;
  const didNothing = !Object.keys(total.kernels).length && !total.compiled_calls && !total.eager_calls;
  const notes = total.notes.map((note) => [didNothing ? "plain" : "muted", note]);
  return [
    ...(didNothing && steppedAside.length ? [] : { attention, compile }[kind](total)),
    ...steppedAside.map((why) => ["main", `Stepped aside: ${why}.`]),
    ...verdicts.map((text) => ["plain", text]),
    ...notes,
  ];
}

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function share(part, whole) {
  const percent = Math.round((100 * part) / whole);
  return percent === 0 ? "<1%" : percent === 100 && part < whole ? ">99%" : `${percent}%`;
}

function attention(total) {
  const kernels = Object.entries(total.kernels).sort(([, a], [, b]) => b - a);
  const calls = kernels.reduce((sum, [, count]) => sum + count, 0);
  if (!calls) return [["warning", "0 calls: the patch had no effect."]];
  const allExact = kernels.every(([name]) => /^(native|flash)/.test(name));
  return [
    ...kernels.map(([name, count]) => ["main", `${name}: ${share(count, calls)} of ${counted(calls, "call")}`]),
    ["plain", `Attention speed: ${speed(total.speedUps)}`],
    ["plain", `Worst error: ${error(total, allExact)}`],
    ...total.redone.map((text) => ["warning", text]),
    ...Object.entries(total.passedOver).map(([why, count]) => ["muted", `${counted(count, "call")} passed over ${why}.`]),
  ];
}

function speed(speedUps) {
  if (!speedUps.length) return "not measured";
  const ends = new Set([Math.min(...speedUps), Math.max(...speedUps)]);
  return `${[...ends].map((end) => `${end.toFixed(2)}×`).join(" to ")} that of ComfyUI's own`;
}

function error({ checked_calls, worst_error }, allExact) {
  if (!checked_calls) return allExact ? "rounding only (exact kernels)" : "not checked";
  return `${(100 * worst_error).toFixed(2)}% in ${counted(checked_calls, "checked call")}`;
}

function compile(total) {
  const calls = total.compiled_calls + total.eager_calls;
  const graphs = total.graphs
    ? `${counted(total.graphs, "new graph")} in ${total.seconds.toFixed(1)} s: ${total.reasons.join("; ")}`
    : "No new graphs, no time spent compiling";
  return [
    ["main", `Compiled: ${total.compiled_calls.toLocaleString("en")} of ${counted(calls, "block call")}`],
    ["plain", graphs],
    ...Object.entries(total.fallbacks).map(([block, why]) => ["warning", `${block} runs uncompiled: ${why}.`]),
  ];
}

function compare({ text }) {
  return text.split("\n").map((line) => ["plain", line]);
}
