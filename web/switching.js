// Switches the open workflow's KJNodes Sage and compile nodes to ours. ComfyUI offers that only for missing nodes.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { widgetNamed } from "./elements.js";

export const switchCommand = {
  id: "SagePatch.SwitchNodes",
  label: "Switch KJNodes' Sage and compile nodes to SagePatch",
  function: switchNodes,
};

/** It edits the saved form, in which a node keeps its id, and so its links, place, colour and bypass. */
async function switchNodes() {
  const offered = await (await api.fetchApi("/node_replacements")).json();
  const { changeTracker } = app.extensionManager.workflow.activeWorkflow;
  changeTracker.captureCanvasState();
  const workflow = JSON.parse(JSON.stringify(app.rootGraph.serialize()));
  const graphs = [workflow, ...(workflow.definitions?.subgraphs ?? [])];
  const everyNode = graphs.flatMap((graph) => graph.nodes);
  const left = [];
  let switched = 0;
  for (const graph of graphs) {
    for (const node of graph.nodes) {
      const replacement = offered[node.type]?.find(({ new_node_id }) => new_node_id.startsWith("SagePatch"));
      if (!replacement) continue;
      const outerNodes = everyNode.filter(({ type }) => type === graph.id);
      if (isSetFromOutside(node, outerNodes)) {
        left.push(`${node.title ?? node.type} (#${node.id})`);
      } else {
        rewrite(node, replacement);
        switched += 1;
      }
    }
  }
  if (switched) await changeTracker.updateState([workflow], changeTracker.undoQueue); // As a redo, so it can be undone.
  app.extensionManager.toast.add({ summary: "SagePatch", ...outcome(switched, left) });
}

/** By a wire, or by a widget on its subgraph's node. Ours take other values, so either would break. */
function isSetFromOutside(node, outerNodes) {
  const promoted = outerNodes.flatMap((outer) => outer.properties?.proxyWidgets ?? []);
  return (
    node.inputs?.some((input) => input.name !== "model" && input.link != null) ||
    promoted.some(([id]) => String(id) === String(node.id))
  );
}

function rewrite(node, { new_node_id, old_widget_ids, input_mapping }) {
  const ours = LiteGraph.createNode(new_node_id);
  for (const { new_id, old_id, set_value } of input_mapping) {
    const widget = widgetNamed(ours, new_id);
    const value = set_value ?? node.widgets_values?.[old_widget_ids.indexOf(old_id)];
    if (!widget || value === undefined) continue;
    widget.value = value;
    widget.callback?.(value); // Turns their choice into ours.
  }
  const { type, size, properties, widgets_values, widgets_values_named } = ours.serialize();
  const inputs = node.inputs?.filter((input) => input.name === "model");
  Object.assign(node, { type, size, properties, widgets_values, widgets_values_named, inputs });
  for (const slot of [...(inputs ?? []), ...(node.outputs ?? [])]) slot.type = "MODEL"; // Their retired nodes take any.
}

function outcome(switched, left) {
  const done = `Switched ${switched} ${switched === 1 ? "node" : "nodes"}.`;
  if (left.length) {
    const cure = "Disconnect that setting and switch again, or replace the node by hand.";
    return { severity: "warn", detail: `${done} A setting of ${left.join(", ")} comes from outside it. ${cure}` };
  }
  const detail = switched ? done : "This workflow has none of KJNodes' Sage or compile nodes.";
  return { severity: "info", detail, life: 8000 };
}
