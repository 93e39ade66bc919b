// A node's status as lines of [tone, text]: a lead that says whether it got faster, and details that fold out.

import { sentence } from "./elements.js";

const BEFORE_A_RUN = {
  attention: "After a run, this shows whether it got faster.",
  compile: "After a run, this shows whether it got faster.",
  compare: "Run the workflow to see the comparison.",
};
const WITHOUT_FIGURES = {
  finished: [
    ["main", "Not used in this run."],
    ["muted", "It is bypassed, no sampler gets its model, or ComfyUI had the result already."],
  ],
  running: [["main", "Running…"]],
  failed: [["main", "This run failed."]],
  cancelled: [["main", "This run was cancelled."]],
};
const WOULD_HELP = {
  attention: "Larger pictures and longer videos gain more. The SagePatch tab says if a faster kernel is missing.",
  compile: "Compiling gains most on large models that fit in the card's memory.",
};
const NO_GAIN = "it gains nothing here: "; // As the supervisor begins that reason.

export function statusFor(kind, { progress, total, state, error, earlier }) {
  if (progress) return { lead: [["main", sentence(progress)]] };
  if (error) return { lead: [["warning", error]] };
  if (earlier) return { lead: [...WITHOUT_FIGURES[state], ["muted", `Last run: ${statusFor(kind, { total: earlier }).lead[0][1]}`]] };
  if (!total) return { lead: WITHOUT_FIGURES[state] ?? [["muted", BEFORE_A_RUN[kind]]] };
  if (kind === "compare") return { lead: total.text.split("\n").map((text, place) => [place ? "plain" : "main", text]) };

  const lead = servedNothing(total) && !total.steppedAside.length ? [["warning", "0 calls: the patch had no effect."]] : outcomes(kind, total);
  lead.push(...sparse(total));
  lead.push(...total.redone.map((text) => ["warning", text]), ...total.notes.map((note) => ["plain", note]));
  lead.push(...Object.entries(total.fallbacks).map(([block, why]) => ["warning", `${block} runs uncompiled: ${why}.`]));
  return { lead, details: servedNothing(total) ? [] : [...{ attention, compile }[kind](total), ...moved(total)] };
}

const servedNothing = (total) => !Object.keys(total.kernels).length && !total.compiled_calls && !total.eager_calls;

/** For where there is room for little: a gain outweighs another node's lack of one, and what is said twice is said once. */
export function leadOfAll(statuses) {
  const told = statuses.filter(([kind, status]) => kind !== "compare" && Object.values(status).some(Boolean));
  const atWork = told.filter(([, { total, progress, error }]) => progress || error || total?.samplings.some((each) => !gainsNothing(each)));
  const withFigures = told.filter(([, { total }]) => total);
  const chosen = [atWork, withFigures, told].find((some) => some.length) ?? [];
  const lines = chosen.flatMap(([kind, status]) => statusFor(kind, status).lead);
  return [...new Map(lines.filter(([tone]) => tone === "main" || tone === "warning").map((line) => [line[1], line])).values()];
}

const gainsNothing = ({ why }) => Boolean(why?.startsWith(NO_GAIN));

/** One for each sampler that had another, with those in which the node worked first. */
function outcomes(kind, { samplings }) {
  const distinct = new Map();
  for (const [place, sampling] of samplings.entries()) {
    const lines = sampling.why ? steppedAside(kind, sampling) : [verdictLine(sampling.verdict ?? {})];
    if (!distinct.has(lines[0][1])) distinct.set(lines[0][1], { place, lines, isAside: Boolean(sampling.why) });
  }
  const sorted = [...distinct.values()].sort((a, b) => a.isAside - b.isAside);
  if (sorted.length === 1) return sorted[0].lines;
  return sorted.map(({ place, lines: [[tone, text]] }) => [tone, `Sampler ${place + 1}: ${text}`]);
}

function steppedAside(kind, { why, verdict }) {
  if (!gainsNothing({ why })) return [["warning", `Stepped aside: ${why}.`]];
  return [
    ["main", verdict?.speed_up > 1 ? "No gain from this node, so it stepped aside." : "No gain here, so ComfyUI runs as usual."],
    ["plain", sentence(`${why.slice(NO_GAIN.length)}.`)],
    ["muted", WOULD_HELP[kind]],
  ];
}

function verdictLine({ not_compared = "it is being trained", ms, stock_ms, speed_up, calls_in_a_step, limits }) {
  if (!speed_up) return ["main", `At work, but not timed against stock: ${not_compared}.`];
  const seconds = (time) => ((time *= calls_in_a_step / 1000) < 0.1 ? time.toFixed(3) : time.toFixed(time < 10 ? 2 : 1));
  // Where the verdict holds only in part, its times are not this run's.
  const more = limits.length ? `, ${limits.join(", ")}` : `: ${seconds(ms)} s a step, was ${seconds(stock_ms)}`;
  if (speed_up >= 1.005) return ["main", `${speed_up.toFixed(speed_up < 1.5 ? 2 : 1)}× faster${more}.`];
  return ["warning", `No faster than stock${more}. With \`backend\` at auto, a node that gains nothing steps aside.`];
}

function moved({ samplings }) {
  const distances = samplings.flatMap(({ verdict }) => verdict?.moved ?? []);
  return distances.length ? [["plain", `The model's output is ${(100 * Math.max(...distances)).toFixed(2)}% from stock's`]] : [];
}

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function share(part, whole) {
  const percent = Math.round((100 * part) / whole);
  return percent === 0 ? "<1%" : percent === 100 && part < whole ? ">99%" : `${percent}%`;
}

function attention(total) {
  const kernels = Object.entries(total.kernels).sort(([, a], [, b]) => b - a);
  const calls = kernels.reduce((sum, [, count]) => sum + count, 0);
  const allExact = kernels.every(([name]) => /^(native|flash)/.test(name));
  return [
    ...kernels.map(([name, count]) => ["plain", `${name}: ${share(count, calls)} of ${counted(calls, "call")}`]),
    ...(total.speedUps.length ? [["plain", `Attention alone: ${speed(total.speedUps)}`]] : []),
    ["plain", `Worst error: ${error(total, allExact)}`],
    ...Object.entries(total.passedOver).map(([why, count]) => ["muted", `${counted(count, "call")} passed over ${why}.`]),
  ];
}

function sparse({ sparse: runs }) {
  if (!runs.length) return [];
  const sum = (of) => runs.reduce((before, run) => before + of(run), 0);
  const skipped = share(sum((run) => run.skipped * run.operations), sum((run) => run.operations));
  const worst = (100 * Math.max(...runs.map((run) => run.worst_error))).toFixed(0);
  const redone = sum((run) => run.redone_heads);
  const text = `Sparse attention skipped ${skipped} in ${counted(sum((run) => run.calls), "call")}, at worst ${worst}% off.`;
  return [
    ["plain", redone ? `${text} ${counted(redone, "head")} redone in full.` : text],
    ["muted", "The picture can differ from stock's. Compare shows how."],
  ];
}

function speed(speedUps) {
  const ends = new Set([Math.min(...speedUps), Math.max(...speedUps)]);
  return `${[...ends].map((end) => `${end.toFixed(2)}×`).join(" to ")} the speed of ComfyUI's own`;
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
    ["plain", `Compiled: ${total.compiled_calls.toLocaleString("en")} of ${counted(calls, "block call")}`],
    ["plain", graphs],
    ...(total.replayed_calls ? [["plain", `Replayed from a CUDA graph: ${counted(total.replayed_calls, "model call")}`]] : []),
  ];
}
