// Marks the backends that this machine lacks. Only labels change, so any workflow still opens and saves as it was.

import { api } from "../../scripts/api.js";
import { onChange, widgetNamed } from "./elements.js";
import { redraw, setNotice } from "./statusBox.js";

let asked;

/** Not before a node needs it: to answer, the server imports the kernel libraries. */
function backends() {
  asked ??= api
    .fetchApi("/sagepatch/backends")
    .then((response) => response.json())
    .catch(() => {
      asked = undefined; // Nothing is marked, and the next node asks again.
      return {};
    });
  return asked;
}

export async function markBackends(node) {
  const known = await backends();
  const widget = widgetNamed(node, "backend");
  const problems = (name) => known[name]?.problems?.join("; ");

  // A problem reads "cause; cure", and a menu has room for the cause.
  widget.options.getOptionLabel = (name) =>
    problems(name) ? `${name} (unavailable: ${problems(name).split("; ")[0]})` : (name ?? "");

  setNotice(node, () => {
    if (widget.value === "disabled") return "Off: the model passes through unchanged. Set backend to auto to turn it on.";
    return problems(widget.value) && `${widget.value} cannot run here: ${problems(widget.value)}. Set backend to auto.`;
  });
  onChange(widget, () => redraw(node));
}
