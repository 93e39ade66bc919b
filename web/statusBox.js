// The box of text at the foot of a node. It is never saved with the workflow, nor sent with the prompt.

import { element, prose } from "./elements.js";
import { viewer } from "./viewer.js";
import { statusFor } from "./wording.js";

export const KINDS = {
  SagePatchAttention: "attention",
  SagePatchCompile: "compile",
  SagePatchCompare: "compare",
  SagePatchCompareGuiders: "compare",
};
const NARROWEST = { attention: 340, compile: 340, compare: 520 };
const MARGIN = 8;
const LOWEST = 28; // One line.
const GAP = 10; // To the title of the node below.
const boxes = new WeakMap();

export function addStatusBox(node) {
  const kind = KINDS[node.comfyClass];
  const content = element("div", "sagepatch-lines");
  const frame = element("div", "sagepatch-status", content);
  frame.setAttribute("role", "status");
  frame.dataset.kind = kind;
  frame.dataset.captureWheel = "true";
  frame.tabIndex = 0;
  let height = LOWEST;
  let grown = 0; // By us, beyond the size that the user gave the node.
  const widget = node.addDOMWidget("sagepatch_status", "sagepatch_status", frame, {
    serialize: false,
    margin: MARGIN,
    getMinHeight: () => height + 2 * MARGIN,
    getMaxHeight: () => height + 2 * MARGIN,
  });
  widget.serialize = false;
  node.setSize([Math.max(node.size[0], NARROWEST[kind]), node.computeSize()[1]]);

  // The node grows with its text as far as the canvas below it is free. The rest of the text scrolls.
  new ResizeObserver(() => {
    if (!content.offsetHeight || !node.graph) return;
    const [withoutBox, own] = [node.computeSize()[1] - height, node.size[1] - grown];
    height = Math.max(LOWEST, Math.min(content.offsetHeight, Math.max(room(node), own) - withoutBox));
    grown = Math.max(withoutBox + height - own, 0);
    frame.style.maxHeight = `${height}px`;
    node.setSize([node.size[0], own + grown]);
    node.setDirtyCanvas(true, true);
  }).observe(content);

  announceIfSwappedIn(node);
  boxes.set(node, { content, status: {}, notice: () => undefined });
  redraw(node);
}

/** The greatest height at which the node covers no other. */
function room(node) {
  const [left, top] = node.pos;
  const below = node.graph.nodes.filter(
    ({ pos: [x, y], size: [width] }) => y > top && x < left + node.size[0] && left < x + width,
  );
  return Math.min(...below.map(({ pos: [, y] }) => y - LiteGraph.NODE_TITLE_HEIGHT - GAP - top));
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
  const box = boxes.get(node);
  if (!box || ["total", "progress", "state", "error", "earlier"].every((name) => box.status[name] === status[name])) return;
  box.status = { ...status };
  redraw(node);
}

/** While `notice` returns a text, the box shows that in place of the status. */
export function setNotice(node, notice) {
  boxes.get(node).notice = notice;
  redraw(node);
}

export function redraw(node) {
  const { content, status, notice } = boxes.get(node);
  const { lead, details } = notice() ? { lead: [["warning", notice()]] } : statusFor(KINDS[node.comfyClass], status);
  const parts = lead.map(line);
  if (details?.length) {
    const fold = element("details", "", element("summary", "sagepatch-muted", "Details"), ...details.map(line));
    fold.open = content.querySelector("details")?.open ?? false;
    parts.push(fold);
  }
  if (!status.progress && status.total?.strips?.length) parts.push(viewer(status.total.strips));
  content.replaceChildren(...parts);
}

function line([tone, text]) {
  return element("div", `sagepatch-${tone}`, ...prose(text));
}
