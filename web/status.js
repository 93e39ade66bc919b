// Puts each node's status into its box, and onto the subgraphs that hold it.

import { app } from "../../scripts/app.js";
import { showBadge } from "./badge.js";
import { statusOf } from "./runs.js";
import { KINDS, show } from "./statusBox.js";

/** Returns the statuses of our nodes in that graph. Inside a subgraph a node's id in a prompt is a path, "12:3". */
export function showAll(graph = app.rootGraph, prefix = "") {
  return graph.nodes.flatMap((node) => {
    const id = `${prefix}${node.id}`;
    if (node.subgraph) {
      const inside = showAll(node.subgraph, `${id}:`);
      showBadge(node, inside);
      return inside;
    }
    if (!(node.comfyClass in KINDS)) return [];
    show(node, statusOf(id));
    return [[KINDS[node.comfyClass], statusOf(id)]];
  });
}
