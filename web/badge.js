// A subgraph's node takes no widget of ours, so it shows the first sentence of the statuses inside it as a badge.

import { app } from "../../scripts/app.js";
import { plain } from "./elements.js";
import { leadOfAll } from "./wording.js";

const LONGEST = 60;
const texts = new WeakMap();
// The newer canvas draws a badge again only when something that it has read in one of the editor's stores changes.
const watched = () => app.extensionManager.workflow.$state;

/** It is invisible until it has a text. */
export function addBadge(node) {
  node.badges.push(() => (watched().sagepatchBadges, new LGraphBadge({ text: texts.get(node) ?? "" })));
}

export function showBadge(node, statuses) {
  const text = textFor(leadOfAll(statuses));
  if (text === (texts.get(node) ?? "")) return;
  texts.set(node, text);
  watched().sagepatchBadges = Symbol();
  node.setDirtyCanvas(true, true);
}

function textFor([lead, ...others]) {
  if (!lead) return "";
  const first = plain(lead[1]).split(/(?<=\.) /)[0];
  const short = first.length > LONGEST ? `${first.slice(0, LONGEST)}…` : first;
  const more = short !== lead[1] || others.some(([tone]) => tone === "warning");
  return `SagePatch: ${short}${more ? " More is inside." : ""}`;
}
