// One toast for each trouble, however many runs meet it.

import { app } from "../../scripts/app.js";
import { plain, sentence } from "./elements.js";
import { added } from "./totals.js";

const warned = new Set();
const troubles = new Map(); // What each attention node met in its last run.

/** It stays until it is closed, since people leave the screen during a long run. */
function toast(summary, detail) {
  app.extensionManager.toast.add({ severity: "warn", summary, detail: plain(detail) });
}

export function toastWarning(text) {
  if (warned.has(text)) return;
  warned.add(text);
  toast("SagePatch", text.startsWith("fp16") ? text : sentence(text));
}

/** Again only after a run without that trouble. */
export function toastReport({ workflow, node, report, needs_attention }) {
  const { redone, notes } = added({}, report);
  let summary;
  if (!report.shapes.length) summary = "SagePatch served 0 calls";
  else if (redone.length) summary = "SagePatch redid a layer";
  else if (needs_attention) summary = "SagePatch met NaN or infinity";

  const key = `${workflow}/${node}`;
  if (summary && summary !== troubles.get(key)) toast(summary, [...redone.slice(0, 1), ...notes].join(" "));
  troubles.set(key, summary);
}
