// The sidebar panel with the doctor's findings.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element, prose } from "./elements.js";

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
      findings.replaceChildren(...laidOut(report.findings));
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

/** The conclusion, what needs doing, and then the rest, folded. */
function laidOut(findings) {
  const problems = findings.filter(({ level }) => level === "problem");
  const advice = findings.filter(({ level, cure }) => level === "info" && cure);
  const unused = findings.filter(({ level, cure }) => level === "info" && !cure);
  const fine = findings.filter(({ level }) => level === "ok");
  const flag = findings.find(({ title }) => title === "--use-sage-attention");
  const conclusion = problems.length
    ? `${problems.length} ${problems.length === 1 ? "problem" : "problems"} found. What to do is below.`
    : "No problem found. SagePatch is ready.";
  const fold = (label, group) =>
    group.length ? [element("details", "", element("summary", "", `${label} (${group.length})`), ...group.map(card))] : [];
  return [
    element("p", "sagepatch-main", conclusion),
    ...(flag?.level === "ok" ? [element("p", "", element("code", "", flag.title), ` ${flag.detail}.`)] : []),
    ...[...problems, ...advice].map(card),
    ...fold("Fine", fine),
    ...fold("Not used here, or only for your information", unused),
  ];
}

function card({ level, title, detail, cure }) {
  const made = element("article", "", element("h3", "", element("span", "sagepatch-level", level), title));
  made.dataset.level = level;
  if (detail) made.append(element("p", "sagepatch-muted", ...prose(detail)));
  if (cure) made.append(element("p", "", ...prose(cure)));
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
