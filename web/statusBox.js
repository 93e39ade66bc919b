// The box of text at the foot of a node. It is never saved with the workflow, nor sent with the prompt.

import { element, prose } from "./elements.js";
import { linesFor } from "./wording.js";

export const KINDS = { SagePatchAttention: "attention", SagePatchCompile: "compile", SagePatchCompare: "compare" };
const NARROWEST = 340;
const MARGIN = 8;
const boxes = new WeakMap();

export function addStatusBox(node) {
  const content = element("div", "sagepatch-lines");
  const frame = element("div", "sagepatch-status", content);
  frame.setAttribute("role", "status");
  frame.dataset.kind = KINDS[node.comfyClass];
  let height = 44;
  const widget = node.addDOMWidget("sagepatch_status", "sagepatch_status", frame, {
    serialize: false,
    margin: MARGIN,
    getMinHeight: () => height,
    getMaxHeight: () => height,
  });
  widget.serialize = false;
  node.setSize([Math.max(node.size[0], NARROWEST), node.computeSize()[1]]);

  // The classic canvas gives a widget the height that it asks for, and knows nothing of wrapped text.
  new ResizeObserver(() => {
    if (!content.offsetHeight) return;
    height = content.offsetHeight + 2 * MARGIN;
    const needed = node.computeSize()[1];
    if (node.size[1] < needed) node.setSize([node.size[0], needed]);
    node.setDirtyCanvas(true, true);
  }).observe(content);

  announceIfSwappedIn(node);
  boxes.set(node, { content, status: {}, notice: () => undefined });
  redraw(node);
}

/** Node replacement puts a node into the graph without `onAdded`, which is what makes the canvas show the box. */
function announceIfSwappedIn(node) {
  const onAdded = node.onAdded;
  let announced = false;
  node.onAdded = function (...values) {
    announced = true;
    return onAdded?.apply(this, values);
  };
  setTimeout(() => {
    if (node.graph && !announced) node.onAdded(node.graph);
  });
}

export function show(node, status) {
  if (!boxes.has(node)) return;
  boxes.get(node).status = status;
  redraw(node);
}

/** While `notice` returns a text, the box shows that in place of the status. */
export function setNotice(node, notice) {
  boxes.get(node).notice = notice;
  redraw(node);
}

export function redraw(node) {
  const { content, status, notice } = boxes.get(node);
  const lines = notice() ? [["warning", notice()]] : linesFor(KINDS[node.comfyClass], status);
  content.replaceChildren(...lines.map(([tone, text]) => element("div", `sagepatch-${tone}`, ...prose(text))));
}
