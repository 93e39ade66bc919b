"""Drives ComfyUI's real front end in a browser."""

import json
import re
import time

from playwright.sync_api import expect

TOAST = ".p-toast-message, [data-testid=toast]"
# The front end looks for a translated help page first, and the server forbids it to look nodes up online. During a
# reload it notes the messages that come before any pack has loaded.
HOSTS_OWN = re.compile(r"404 .*/docs/\w+/en\.md|Content Security Policy|Unhandled message")
RUN_MS = 600_000
SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Minimap.Visible": False,
    "Comfy.Graph.CanvasInfo": False,
    "Comfy.VueNodes.Enabled": False,
    "LiteGraph.Canvas.MaximumFps": 10,
}
expect.set_options(timeout=30_000)


class Editor:
    def __init__(self, browser, server):
        self.server, self.errors = server, []
        server.request("/settings", SETTINGS)
        context = browser.new_context(
            viewport={"width": 1500, "height": 900},
            permissions=["clipboard-read", "clipboard-write"],
            reduced_motion="reduce",
        )
        context.set_default_timeout(120_000)
        self.page = context.new_page()
        self.page.on("pageerror", lambda error: self.errors.append(f"{error.stack or error.message}"))
        self.page.on("console", self._note)
        self.page.goto(server.url)
        self._wait_until_ready()

    def _note(self, message):
        if message.type in ("error", "warning"):
            self.errors.append(f"{message.text} {message.location['url']}")

    def _wait_until_ready(self):
        self.page.wait_for_function(
            "() => window.app?.extensionManager?.workflow?.activeWorkflow && !app.extensionManager.spinner"
        )

    def errors_of_the_pack(self):
        return [error for error in self.errors if "sagepatch" in error.lower() and not HOSTS_OWN.search(error)]

    def reload(self):
        self.page.reload()
        self._wait_until_ready()

    def close(self):
        self.page.context.close()

    def command(self, name):
        self.page.evaluate("name => app.extensionManager.command.execute(name)", name)

    def start_afresh(self, renderer):
        self.page.keyboard.press("Escape")
        self.dismiss_toasts()
        self.page.evaluate("app.extensionManager.sidebarTab.activeSidebarTabId = null")
        self.page.evaluate("on => app.extensionManager.setting.set('Comfy.VueNodes.Enabled', on)", renderer == "newer")
        self.page.evaluate("app.extensionManager.setting.set('Comfy.RightSidePanel.IsOpen', false)")
        self.renderer = renderer
        self.open({"version": 0.4, "nodes": [], "links": [], "extra": {"ds": {"scale": 0.8, "offset": [100, 150]}}})

    def open(self, workflow):
        self.page.evaluate("workflow => app.loadGraphData(workflow)", workflow)

    def add(self, kind, x, y, **values):
        script = """([kind, x, y]) => {
            const node = LiteGraph.createNode(kind);
            node.pos = [x, y];
            app.rootGraph.add(node);
            return node.id;
        }"""
        node = self.page.evaluate(script, [kind, x, y])
        self.set(node, **values)
        return node

    def double_click(self, x, y):
        """The canvas allows 300 ms between the presses, which a busy CPU misses. So the events bring their times."""
        self.page.mouse.move(x, y)
        devtools, start = self.page.context.new_cdp_session(self.page), time.time()
        for number, kind in enumerate(["mousePressed", "mouseReleased"] * 2):
            event = {"type": kind, "x": x, "y": y, "button": "left", "clickCount": 1 + number // 2}
            devtools.send("Input.dispatchMouseEvent", {**event, "timestamp": start + number / 1000})
        devtools.detach()

    def add_by_search(self, words, x, y):
        before = self.page.evaluate("app.rootGraph.nodes.length")
        self.double_click(x, y)
        dialog = self.page.get_by_role("dialog")
        dialog.locator("input[type=text]").first.fill(words)
        expect(dialog.get_by_role("option").first).to_contain_text(words)
        self.page.keyboard.press("Enter")
        self.page.wait_for_function("before => app.rootGraph.nodes.length > before", arg=before)
        expect(dialog).to_have_count(0)
        self.page.mouse.click(x, y)  # The new node follows the pointer until it is put down.
        return self.page.evaluate("app.rootGraph.nodes.at(-1).id")

    def set(self, node, **values):
        script = """([id, values]) => {
            for (const [name, value] of Object.entries(values)) {
                const widget = app.rootGraph.getNodeById(id).widgets.find((widget) => widget.name === name);
                widget.value = value;
                widget.callback?.(value);
            }
        }"""
        self.page.evaluate(script, [node, values])

    def wire(self, target, **sources):
        """Each source is a node and the number of its output."""
        script = """([id, sources]) => {
            const target = app.rootGraph.getNodeById(id);
            return Object.entries(sources).every(([name, [source, slot]]) =>
                app.rootGraph.getNodeById(source).connect(slot, target, target.findInputSlot(name)));
        }"""
        assert self.page.evaluate(script, [target, {name: list(source) for name, source in sources.items()}])

    def run(self, ending="execution_success"):
        """Presses Run and waits for the end. Returns the nodes that the host's cache answered for."""
        script = """() => {
            window.runEnded = undefined;
            app.api.addEventListener("execution_cached", ({ detail }) => (window.cached = detail), { once: true });
            for (const end of ["execution_success", "execution_error", "execution_interrupted"]) {
                app.api.addEventListener(end, ({ detail }) => (window.runEnded = { end, ...detail }), { once: true });
            }
        }"""
        self.page.evaluate(script)
        self.page.get_by_test_id("queue-button").click()
        ended = self.page.wait_for_function("() => window.runEnded", timeout=RUN_MS, polling=100).json_value()
        assert ended["end"] == ending, ended
        return self.page.evaluate("cached.nodes")

    def find(self, kind):
        return self.page.evaluate("kind => app.rootGraph.findNodesByType(kind)[0]?.id", kind)

    def click_on(self, node, widget=None):
        """On the classic canvas: the node's title, or one of its widgets."""
        script = """([id, name]) => {
            const node = app.rootGraph.getNodeById(id);
            const y = name ? node.widgets.find((widget) => widget.name === name).y + 10 : -15;
            return app.canvasPosToClientPos([node.pos[0] + node.size[0] / 2, node.pos[1] + y]);
        }"""
        self.page.mouse.click(*self.page.evaluate(script, [node, widget]))

    def choices(self, node, widget):
        """Opens the widget's menu."""
        if self.renderer == "classic":
            self.click_on(node, widget)
            return self.page.locator(".litecontextmenu .litemenu-entry")
        self.page.locator(f'[data-node-id="{node}"]').get_by_role("combobox", name=widget).click()
        return self.page.get_by_role("option")

    def save_as(self, name):
        self.page.evaluate("() => { app.extensionManager.command.execute('Comfy.SaveWorkflowAs'); }")
        field = self.page.get_by_role("dialog").get_by_role("textbox")
        field.fill(name)
        with self.page.expect_response(lambda answer: name in answer.url and answer.request.method == "POST"):
            field.press("Enter")
        self.page.wait_for_function("name => app.extensionManager.workflow.activeWorkflow.filename === name", arg=name)
        return (self.server.folder / "user" / "default" / "workflows" / f"{name}.json").read_text(encoding="utf-8")

    def watch_statuses(self):
        """From now on `statuses_seen` keeps each text, also one that shows only for a moment."""
        script = """() => {
            window.statusesSeen = new Set();
            for (const box of document.querySelectorAll(".sagepatch-lines")) {
                new MutationObserver(() => statusesSeen.add(box.textContent)).observe(box, { childList: true });
            }
        }"""
        self.page.evaluate(script)

    def statuses_seen(self):
        return self.page.evaluate("[...statusesSeen]")

    def status(self, kind):
        return self.page.locator(f".sagepatch-status[data-kind={kind}]:visible")

    def expect_badge(self, node, pattern):
        if self.renderer == "newer":
            expect(self.page.locator(f'[data-node-id="{node}"]').get_by_text(re.compile(pattern))).to_be_visible()
        script = """([id, pattern]) => {
            const badges = app.rootGraph.getNodeById(id).badges.map((badge) => (badge.call ? badge() : badge));
            const ours = badges.filter(({ text }) => text?.startsWith("SagePatch:"));
            return ours.length === 1 && new RegExp(pattern).test(ours[0].text);
        }"""
        self.page.wait_for_function(script, arg=[node, pattern], timeout=30_000)

    def toasts(self):
        return self.page.locator(TOAST).filter(has_text="SagePatch")

    def open_panel(self):
        self.page.get_by_role("button", name="SagePatch: check this machine").click()

    def dismiss_toasts(self):
        self.page.evaluate("() => { const { toast } = app.extensionManager; (toast.dismissAll ?? toast.removeAll)(); }")

    def exported(self):
        """The open workflow in the editor's format and in the API's."""
        both = json.loads(self.page.evaluate("async () => JSON.stringify(await app.graphToPrompt())"))
        return both["workflow"], both["output"]

    def missing_nodes(self):
        return self.page.evaluate(
            "app.rootGraph.nodes.map(n => n.type).filter(t => !LiteGraph.registered_node_types[t])"
        )
