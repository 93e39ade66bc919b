// The extension's entry: connects the other modules to ComfyUI.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { acceptAliases } from "./aliases.js";
import { markBackends } from "./backends.js";
import { addBadge } from "./badge.js";
import { doctorTab } from "./doctor.js";
import { element } from "./elements.js";
import { watchRuns } from "./runs.js";
import { rankByAliases } from "./search.js";
import { showAll } from "./status.js";
import { KINDS, addStatusBox } from "./statusBox.js";
import { switchCommand } from "./switching.js";
import { toastFlag, toastReport, toastWarning } from "./toasts.js";

app.registerExtension({
  name: "SagePatch",
  commands: [switchCommand],
  menuCommands: [{ path: ["Edit"], commands: [switchCommand.id] }],

  setup() {
    const href = new URL("sagepatch.css", import.meta.url).href;
    document.head.append(Object.assign(element("link"), { rel: "stylesheet", href }));
    app.extensionManager.registerSidebarTab(doctorTab);

    api.addEventListener("sagepatch.warning", ({ detail }) => toastWarning(detail.text));
    api.addEventListener("sagepatch.status", ({ detail }) => detail.report && toastReport(detail));
    watchRuns((run) => {
      showAll();
      toastFlag(run);
    });
  },

  nodeCreated(node) {
    if (node.subgraph) addBadge(node);
    if (!(node.comfyClass in KINDS)) return;
    acceptAliases(node);
    addStatusBox(node);
    if (KINDS[node.comfyClass] === "attention") markBackends(node);
  },

  beforeRegisterVueAppNodeDefs: rankByAliases,
  afterConfigureGraph: showAll,
});
