// The sidebar panel with the doctor's findings.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element } from "./elements.js";

let panel;

export const doctorTab = {
  id: "sagepatch",
  type: "custom",
  icon: "pi pi-bolt",
  title: "SagePatch",
  tooltip: "SagePatch: check this machine",
  render(container) {
    panel ??= newPanel();
    if (!container.contains(panel)) container.replaceChildren(panel);
  },
  // The host hands the same container to the next pack's tab.
  destroy: () => panel?.remove(),
};

function newPanel() {
  const findings = element("div", "sagepatch-findings");
  const copy = element("button", "", "Copy");
  const again = element("button", "", "Check again");

  async function examine() {
    copy.disabled = again.disabled = true;
    findings.replaceChildren(element("p", "sagepatch-muted", "Trying each kernel. The first time takes a minute or two."));
    try {
      const report = await (await api.fetchApi("/sagepatch/doctor")).json();
      const problemsFirst = (a, b) => (b.level === "problem") - (a.level === "problem");
      findings.replaceChildren(...report.findings.sort(problemsFirst).map(card));
      copy.onclick = () => copyText(report.text);
      copy.disabled = false;
    } catch (error) {
      const text = `ComfyUI did not answer (${error.message}). Check that it is running, then check again.`;
      findings.replaceChildren(element("p", "sagepatch-warning", text));
    }
    again.disabled = false;
  }

  again.onclick = examine;
  examine();
  const header = element("header", "", element("h2", "", "SagePatch doctor"), copy, again);
  return element("section", "sagepatch-doctor", header, findings);
}

function card({ level, title, detail, cure }) {
  const made = element("article", "", element("h3", "", element("span", "sagepatch-level", level), title));
  made.dataset.level = level;
  if (detail) made.append(element("p", "sagepatch-muted", detail));
  if (cure) made.append(element("p", "", cure));
  return made;
}

async function copyText(text) {
  const copied = await (navigator.clipboard?.writeText(text) ?? Promise.reject()).then(
    () => true,
    () => copyBySelecting(text),
  );
  app.extensionManager.toast.add({
    severity: copied ? "success" : "warn",
    summary: copied ? "Findings copied" : "The browser refused to copy. Select the findings and copy them by hand.",
    life: 3000,
  });
}

/** A page served over plain HTTP from another machine has no clipboard API. */
function copyBySelecting(text) {
  const field = element("textarea", "", text);
  panel.append(field);
  field.select();
  const copied = document.execCommand("copy");
  field.remove();
  return copied;
}
