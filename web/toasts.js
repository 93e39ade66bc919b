// One toast for each trouble, however many runs meet it.

import { app } from "../../scripts/app.js";
import { plain, sentence } from "./elements.js";
import { added } from "./totals.js";
import { leadOfAll } from "./wording.js";

const warned = new Set();
const flagSaid = new Set();
const troubles = new Map(); // What each node met in its last run.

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
export function toastReport({ node, kind, report, needs_attention }) {
  const { redone, notes, steppedAside } = added({}, report);
  let summary;
  if (!needs_attention) summary = undefined;
  else if (steppedAside.length) summary = "SagePatch stepped aside";
  else if (redone.length) summary = "SagePatch redid a layer";
  else if (report.shapes?.length === 0) summary = "SagePatch served 0 calls";
  else summary = "SagePatch met NaN or infinity";

  const key = `${app.rootGraph.id}/${node}/${kind}`;
  const details = [...steppedAside.map((why) => sentence(`${why}.`)), ...redone.slice(0, 1), ...notes];
  if (summary && summary !== troubles.get(key)) toast(summary, details.join(" "));
  troubles.set(key, summary);
}

/** The launch flag has no node to show its verdict. A verdict is stored, so this comes once for each model and size. */
export function toastFlag(run) {
  const status = run?.state === "finished" && run.nodes.get("attention");
  // A trouble has a toast of its own, and attention that somebody else chose needs none.
  const [tone, detail] = (status && leadOfAll([["attention", status]])[0]) || [];
  if (tone !== "main" || flagSaid.has(detail)) return;
  flagSaid.add(detail);
  app.extensionManager.toast.add({ severity: "info", summary: "SagePatch, by --use-sage-attention", detail: plain(detail) });
}
