// What happened in each run that this page has watched from its start. A status is only ever read from one run.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { added } from "./totals.js";

const MOST_RUNS = 200;
const runs = new Map(); // By prompt id, the oldest first.
const queuedBy = new WeakMap(); // The prompt ids of each open workflow. A picture's workflow opens as another.

/** `changed` is called after every event, with the run that it belongs to. */
export function watchRuns(changed) {
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = async function (...values) {
    const workflow = app.extensionManager.workflow.activeWorkflow;
    const answer = await queuePrompt.apply(this, values);
    if (workflow) queuedBy.set(workflow, (queuedBy.get(workflow) ?? new Set()).add(answer?.prompt_id));
    queueMicrotask(() => changed(runs.get(answer?.prompt_id))); // An error of ours must not reach the caller.
    return answer;
  };

  // The editor makes a workflow the open one only after it has configured its graph.
  app.extensionManager.workflow.$onAction(({ name, args: [opened], store, after }) => {
    if (name !== "openWorkflow") return;
    // A picture that is opened again, over its own tab, replaces all that was done there. An undo does not.
    if (opened === store.activeWorkflow && !opened.changeTracker?._restoringState) queuedBy.delete(opened);
    after(() => changed());
  });

  const on = (name, note) =>
    api.addEventListener(name, ({ detail }) => {
      const run = runs.get(detail.prompt_id ?? detail.prompt);
      if (run?.state !== "running") return;
      note(run, detail);
      changed(run);
    });
  api.addEventListener("execution_start", ({ detail }) => {
    runs.set(detail.prompt_id, { state: "running", nodes: new Map() });
    if (runs.size > MOST_RUNS) runs.delete(runs.keys().next().value);
    changed();
  });
  on("sagepatch.status", noteStatus);
  on("executed", noteComparison);
  on("progress", noteStep);
  on("execution_success", (run) => (run.state = "finished"));
  on("execution_interrupted", (run) => (run.state = "cancelled"));
  on("execution_error", (run, { node_id, exception_message }) => {
    Object.assign(run, { state: "failed", failedAt: String(node_id), error: exception_message.trim() });
  });
  api.addEventListener("reconnecting", () => {
    // Events are lost meanwhile, and the server may come back as another.
    for (const run of runs.values()) if (run.state === "running") run.state = "unknown";
    changed();
  });
}

/** The launch flag has no node, and reports under the name of its kind. */
function noteStatus(run, { node, kind, progress, report }) {
  const key = String(node ?? kind);
  const { total } = run.nodes.get(key) ?? {};
  // Several samplers may share one patch, and their reports add up.
  run.nodes.set(key, { kind, progress, total: report ? added(total ?? {}, report) : total });
}

/** That is the node's own output, which the host sends again when the node is cached. */
function noteComparison(run, { node, output }) {
  const strips = output?.sagepatch_strips;
  if (strips) run.nodes.set(String(node), { total: { text: output.text.join("\n"), strips } });
}

function noteStep(run) {
  for (const status of run.nodes.values()) {
    if (status.kind === "compile" && status.progress) status.progress = "compiled, and now sampling.";
  }
}

/** For a node of the open workflow, by its id in a prompt. */
export function statusOf(id) {
  const own = queuedBy.get(app.extensionManager.workflow.activeWorkflow);
  const [run, before] = [...runs].flatMap(([prompt, run]) => (own?.has(prompt) ? [run] : [])).reverse();
  if (!run || run.state === "unknown") return {};
  if (run.state === "finished") return { state: run.state, total: run.nodes.get(id)?.total };
  if (run.state !== "running") return { state: run.state, error: run.failedAt === id ? run.error : undefined };
  // In a long queue the next run begins at once, and no status would ever be seen.
  return run.nodes.get(id) ?? { state: run.state, earlier: before?.state === "finished" && before.nodes.get(id)?.total };
}
