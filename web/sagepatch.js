// The extension's entry: connects the other modules to ComfyUI.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { acceptAliases } from "./aliases.js";
import { markBackends } from "./backends.js";
import { doctorTab } from "./doctor.js";
import { element } from "./elements.js";
import * as status from "./status.js";
import { KINDS, addStatusBox } from "./statusBox.js";
import { switchCommand } from "./switching.js";
import { toastReport, toastWarning } from "./toasts.js";

app.registerExtension({
  name: "SagePatch",
  commands: [switchCommand],
  menuCommands: [{ path: ["Edit"], commands: [switchCommand.id] }],

  setup() {
    const href = new URL("sagepatch.css", import.meta.url).href;
    document.head.append(Object.assign(element("link"), { rel: "stylesheet", href }));
    app.extensionManager.registerSidebarTab(doctorTab);

    api.addEventListener("sagepatch.warning", ({ detail }) => toastWarning(detail.text));
    api.addEventListener("sagepatch.status", ({ detail }) => {
      status.receive(detail);
      if (detail.report) toastReport(detail);
    });
    api.addEventListener("executed", ({ detail }) => status.receiveOutput(detail));
    api.addEventListener("progress", status.stepDone);
    for (const end of ["execution_success", "execution_error", "execution_interrupted"]) {
      api.addEventListener(end, status.runEnded);
    }
  },

  nodeCreated(node) {
    if (!(node.comfyClass in KINDS)) return;
    acceptAliases(node);
    addStatusBox(node);
    if (KINDS[node.comfyClass] === "attention") markBackends(node);
  },

  afterConfigureGraph: status.showAll,
});
