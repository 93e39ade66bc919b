// What each node last reported, by workflow and node. It outlasts a change of tab, an undo and a reload.

import { app } from "../../scripts/app.js";
import { KINDS, show } from "./statusBox.js";
import { added } from "./totals.js";

const STORAGE_KEY = "SagePatch.status";
const MOST_STATUSES = 100;
const statuses = new Map(stored());
const underWay = new Map(); // The progress of the running prompt.
let latest = {}; // The last prompt that reported, and its workflow, which need not be the open one.

function stored() {
  try {
    return JSON.parse(sessionStorage.getItem(STORAGE_KEY)) ?? [];
  } catch {
    return [];
  }
}

function remember(key, status) {
  statuses.delete(key); // The newest go last, and are kept longest.
  statuses.set(key, status);
  try {
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify([...statuses].slice(-MOST_STATUSES)));
  } catch {
    // Storage is full or forbidden; the status then lasts until the page is reloaded.
  }
}

const keyOf = (workflow, node, kind) => `${workflow}/${node}/${kind}`;

/** Each node with its id in a prompt, which inside a subgraph is a path such as "12:3". */
function* allNodes(graph = app.rootGraph, prefix = "") {
  for (const node of graph.nodes) {
    yield [node, `${prefix}${node.id}`];
    if (node.subgraph) yield* allNodes(node.subgraph, `${prefix}${node.id}:`);
  }
}

export function showAll() {
  for (const [node, id] of allNodes()) {
    const key = keyOf(app.rootGraph.id, id, KINDS[node.comfyClass]);
    show(node, { ...statuses.get(key), progress: underWay.get(key)?.progress });
  }
}

export function receive({ workflow, prompt, node, kind, progress, report }) {
  const key = keyOf(workflow, node, kind);
  latest = { prompt, workflow };
  if (progress) {
    underWay.set(key, { kind, progress });
  } else {
    underWay.delete(key);
    // Several samplers may share one patch, and a prompt's reports add up.
    const earlier = statuses.get(key)?.prompt === prompt ? statuses.get(key).total : undefined;
    remember(key, { prompt, total: report && added(earlier ?? {}, report) });
  }
  showAll();
}

/** The comparison's text is the node's own output, which the host sends again when the node is cached. */
export function receiveOutput({ node: id, output, prompt_id: prompt }) {
  const workflow = prompt === latest.prompt ? latest.workflow : app.rootGraph.id;
  const key = keyOf(workflow, id, "compare");
  const isOpenComparison = ([node, nodeId]) => nodeId === String(id) && KINDS[node.comfyClass] === "compare";
  if (!output?.text || !(underWay.delete(key) || [...allNodes()].some(isOpenComparison))) return;
  remember(key, { total: { text: output.text.join("\n") } });
  showAll();
}

export function stepDone() {
  const compiling = [...underWay.values()].filter(({ kind }) => kind === "compile");
  for (const entry of compiling) entry.progress = "compiled, and now sampling.";
  if (compiling.length) showAll();
}

export function runEnded() {
  underWay.clear();
  showAll();
}
