// Compare's pictures: a wipe between A and B, their difference, and a slider for the frames of a video.

import { api } from "../../scripts/api.js";
import { element } from "./elements.js";

/** Each strip is one picture file that holds A, B and their difference, side by side. */
export function viewer(strips) {
  const [a, b, difference] = [0, 1, 2].map((place) => {
    const picture = element("img");
    picture.style.left = `${-100 * place}%`;
    picture.draggable = false;
    return element("div", "sagepatch-layer", picture);
  });
  const label = (text, side) => element("span", `sagepatch-label sagepatch-${side}`, text);
  a.append(label("A", "left"));
  b.append(label("B", "right"));
  difference.append(label("Difference, 8 times brighter", "left"));
  const stage = element("div", "sagepatch-stage", b, a, difference);
  a.firstChild.onload = ({ target }) => stage.style.setProperty("--shape", target.naturalWidth / 3 / target.naturalHeight);

  const wipe = control("Wipe", { type: "range", max: 100, value: 50 }, ({ value }) => {
    stage.style.setProperty("--wipe", `${value}%`);
  });
  const frame = control("Frame", { type: "range", max: strips.length - 1, value: 0 }, ({ value }) => {
    const address = api.apiURL(`/view?${new URLSearchParams(strips[value])}`);
    for (const layer of [a, b, difference]) layer.firstChild.src = address;
  });
  const differs = control("Difference", { type: "checkbox" }, ({ checked }) => (difference.hidden = !checked));
  const enlarge = element("button", "", "Full screen");
  const controls = element("div", "sagepatch-controls", wipe, ...(strips.length > 1 ? [frame] : []), differs, enlarge);
  const whole = element("div", "sagepatch-viewer", controls, stage);
  enlarge.onclick = () => (document.fullscreenElement ? document.exitFullscreen() : whole.requestFullscreen());
  return whole;
}

function control(name, properties, apply) {
  const input = Object.assign(element("input"), properties);
  input.oninput = () => apply(input);
  input.onpointerdown = (event) => event.stopPropagation(); // Or dragging a slider would drag the node.
  apply(input);
  return element("label", "", name, input);
}
