// Adds a sampling's report to those before it in the same prompt.

export function added(total, report) {
  const sum = (name) => (total[name] ?? 0) + (report[name] ?? 0);
  const distinct = (name, values) => [...new Set([...(total[name] ?? []), ...(values ?? [])])];
  const counted = (name, entries) => {
    const counts = { ...total[name] };
    for (const [what, count] of entries ?? []) counts[what] = (counts[what] ?? 0) + count;
    return counts;
  };
  const layers = (names) => names.slice(0, 2).join("; ") + (names.length > 2 ? ` and ${names.length - 2} more` : "");
  return {
    kernels: counted("kernels", report.shapes?.map(({ kernel, calls }) => [shortName(kernel), calls])),
    passedOver: counted("passedOver", report.passed_over?.map((p) => [`${p.backend}: ${p.reason}`, p.calls])),
    redone: distinct(
      "redone",
      report.redone?.map((r) => `${r.backend} ${r.fault} in ${layers(r.layers)}. Redone with ${r.replacement}.`),
    ),
    speedUps: distinct("speedUps", report.speed_up ? [report.speed_up.toFixed(2)] : []),
    samplings: [...(total.samplings ?? []), { verdict: report.verdict, why: report.stepped_aside }],
    steppedAside: distinct("steppedAside", report.stepped_aside ? [report.stepped_aside] : []),
    worst_error: Math.max(total.worst_error ?? 0, report.worst_error ?? 0),
    checked_calls: sum("checked_calls"),
    sparse: [...(total.sparse ?? []), ...(report.sparse ? [report.sparse] : [])],
    notes: distinct("notes", report.notes),
    graphs: sum("graphs"),
    seconds: sum("seconds"),
    compiled_calls: sum("compiled_calls"),
    eager_calls: sum("eager_calls"),
    replayed_calls: sum("replayed_calls"),
    reasons: distinct("reasons", report.reasons),
    fallbacks: { ...total.fallbacks, ...report.fallbacks },
  };
}

/** Which of torch's kernels ran is worth knowing; the tile sizes of ours are not. */
function shortName(kernel) {
  return kernel.startsWith("native/") ? kernel : kernel.split("/")[0];
}
