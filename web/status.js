// Puts each node's status into its box, and onto the subgraphs that hold it.

import { app } from "../../scripts/app.js";
import { showBadge } from "./badge.js";
import { statusOf } from "./runs.js";
import { KINDS, show } from "./statusBox.js";

export function showAll() {
  const statuses = new Map();
  collect(app.rootGraph, "", statuses);
  // Several nodes can stand for one subgraph, whose own nodes then show the first of them that has figures.
  for (const [node, each] of statuses) show(node, each.find(({ total, progress, error }) => total || progress || error) ?? each[0]);
}

/** Returns the statuses of our nodes in that graph. Inside a subgraph a node's id in a prompt is a path, "12:3". */
function collect(graph, prefix, statuses) {
  return graph.nodes.flatMap((node) => {
    const id = `${prefix}${node.id}`;
    if (node.subgraph) {
      const inside = collect(node.subgraph, `${id}:`, statuses);
      showBadge(node, inside);
      return inside;
    }
    if (!(node.comfyClass in KINDS)) return [];
    const status = statusOf(id);
    statuses.set(node, [...(statuses.get(node) ?? []), status]);
    return [[KINDS[node.comfyClass], status]];
  });
}
