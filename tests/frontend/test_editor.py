"""The pack in the real front end. One file, so that one worker's server, browser and compiled graphs serve it all.

Set SAGEPATCH_SCREENSHOTS to a folder to keep a picture of each test's end.
"""

import itertools
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from sagepatch.cli.comfyui import PACK

SAVED = Path(__file__).with_name("saved")
SEEDS = itertools.count(1)  # So that the host's cache never answers in a sampler's place.
MARKUP = '<img src="" id="planted-markup"><b>bold</b>'
EXAMPLES = {
    "Flux with SagePatch": ("flux", {"EmptySD3LatentImage": {"width": 160, "height": 160}}),
    "Compare speed and quality": ("flux", {"EmptySD3LatentImage": {"width": 160, "height": 160}}),
    "Wan with SagePatch": ("wan", {"EmptyHunyuanLatentVideo": {"width": 64, "height": 64, "length": 5}}),
    "SDXL with SagePatch": ("sdxl", {"EmptyLatentImage": {"width": 64, "height": 64}}),
}


def on(*editors):
    return pytest.mark.parametrize("editor", editors, indirect=True)


def read(file):
    return json.loads(file.read_text(encoding="utf-8"))


def small_flux(editor, fault="none"):
    """All but the patches, which go between `source` and `sampler`."""
    loader = editor.add("SmallCheckpoint", 0, 0, family="flux")
    source = editor.add("PlantedFault", 0, 200, fault=fault)
    inputs = editor.add("SagePatchRandomInputs", 0, 560, name="small-flux")
    sampler = editor.add("KSampler", 1200, 100, seed=next(SEEDS), steps=1, cfg=1)
    editor.wire(source, model=(loader, 0))
    editor.wire(sampler, positive=(inputs, 0), negative=(inputs, 0), latent_image=(inputs, 1))
    editor.wire(editor.add("SaveLatent", 1200, 600), samples=(sampler, 0))
    return SimpleNamespace(source=source, sampler=sampler)


def patched_flux(editor, fault="none", **values):
    graph = small_flux(editor, fault)
    graph.attention = editor.add("SagePatchAttention", 400, 100, **values)
    editor.wire(graph.attention, model=(graph.source, 0))
    editor.wire(graph.sampler, model=(graph.attention, 0))
    return graph


def test_a_redone_layer_raises_one_toast_and_its_error_stays_text(editor):
    graph = patched_flux(editor, "failing kernel", backend="triton_int8")
    editor.run()
    editor.set(graph.sampler, steps=2)
    editor.run()
    expect(editor.status("attention")).to_contain_text(re.compile(r"native\S*: 100% of 8 calls"))
    expect(editor.status("attention")).to_contain_text(MARKUP)
    expect(editor.status("attention")).to_contain_text("Redone with native.")
    expect(editor.toasts()).to_have_count(1)
    expect(editor.toasts()).to_contain_text("redid a layer")
    expect(editor.toasts()).to_contain_text(MARKUP)
    expect(editor.page.locator("#planted-markup")).to_have_count(0)


def test_no_calls_raise_one_toast(editor):
    graph = patched_flux(editor, "another override")
    editor.run()
    editor.set(graph.sampler, steps=2)
    editor.run()
    expect(editor.status("attention")).to_contain_text("0 calls: the patch had no effect.")
    expect(editor.toasts()).to_have_count(1)
    expect(editor.toasts()).to_contain_text(re.compile("served 0 calls.*took every call"))


def test_shares_add_up_over_a_prompts_samplers(editor):
    graph = patched_flux(editor, backend="triton_int8", exact_blocks="0-2")
    second, inputs = editor.add("KSampler", 850, 100, steps=1, cfg=1), editor.find("SagePatchRandomInputs")
    wires = {"positive": (inputs, 0), "negative": (inputs, 0), "latent_image": (inputs, 1)}
    editor.wire(second, model=(graph.attention, 0), **wires)
    editor.wire(graph.sampler, latent_image=(second, 0))
    editor.run()
    expect(editor.status("attention")).to_contain_text(re.compile(r"native\S*: 75% of 8 calls"))
    expect(editor.status("attention")).to_contain_text("triton_int8: 25% of 8 calls")
    expect(editor.toasts()).to_have_count(0)


def test_a_measured_speed_up_and_a_fallback_are_worded(editor):
    """Only a GPU has kernels to time against each other, so this report is handed to the page."""
    node = editor.add("SagePatchAttention", 400, 100)
    report = {
        "shapes": [{"kernel": "triton_fp8/64x128", "calls": 1200}, {"kernel": "native/cudnn", "calls": 3}],
        "passed_over": [{"backend": "sage", "reason": "it takes no mask", "calls": 3}],
        "speed_up": 2.304,
        "verdict": {"ms": 500.2, "stock_ms": 900.4, "speed_up": 1.8, "moved": 0.0123},
    }
    script = """([node, report]) => app.api.dispatchCustomEvent(
        "sagepatch.status", { workflow: app.rootGraph.id, prompt: "1", kind: "attention", node, report })"""
    editor.page.evaluate(script, [node, report])
    for words in ("triton_fp8: >99% of 1,203", "cudnn: <1%", "2.30×", "3 calls passed over sage: it takes no mask."):
        expect(editor.status("attention")).to_contain_text(words)
    expect(editor.status("attention")).to_contain_text(
        "1.80× stock speed (500 ms, stock 900 ms), output moved by 1.23%"
    )


@pytest.mark.parametrize("kind", ["attention", "compile"])
def test_a_node_that_steps_aside_says_why_and_only_a_fault_raises_a_toast(editor, kind):
    node = editor.add(f"SagePatch{kind.title()}", 400, 100)
    script = """([node, kind, prompt, report, needs_attention]) => app.api.dispatchCustomEvent(
        "sagepatch.status", { workflow: app.rootGraph.id, prompt, kind, node, report, needs_attention })"""
    for why, is_fault in (("it gains nothing here", False), ("it ran out of memory", True)):
        editor.page.evaluate(script, [node, kind, why, {"shapes": [], "stepped_aside": why}, is_fault])
        expect(editor.status(kind)).to_have_text(f"Stepped aside: {why}.")
        expect(editor.toasts()).to_have_count(int(is_fault))
    expect(editor.toasts()).to_contain_text("It ran out of memory.")


def test_a_status_finds_its_own_node_and_workflow(editor):
    graph = patched_flux(editor)
    editor.run()
    expect(editor.status("attention")).to_contain_text("100% of 4 calls")

    # The same settings under a new id, which the host's cache would take for the old node.
    editor.page.evaluate(
        """id => {
            const node = app.rootGraph.getNodeById(id);
            app.canvas.openSubgraph(app.rootGraph.convertToSubgraph(new Set([node])).subgraph);
        }""",
        graph.attention,
    )
    editor.set(graph.sampler, steps=2)
    editor.run()
    expect(editor.status("attention")).to_contain_text("100% of 8 calls")

    editor.start_afresh("classic")
    assert patched_flux(editor).attention == graph.attention
    editor.open(editor.exported()[0])
    expect(editor.status("attention")).to_contain_text("After a sampler has run")


def test_a_node_opens_its_help_page(editor):
    node = editor.add("SagePatchAttention", 400, 100)
    expect(editor.status("attention")).to_be_visible()
    button = editor.page.get_by_test_id("info-button")
    for _ in range(20):  # The canvas drops a click that comes before it has drawn the new node.
        if button.is_visible():
            break
        editor.click_on(node)
        editor.page.wait_for_timeout(1000)
    button.click()
    expect(editor.page.get_by_role("heading", name="What the node shows")).to_be_visible()


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_opens_from_the_templates_and_runs(editor, name):
    assert sorted(EXAMPLES) == sorted(file.stem for file in (PACK / "example_workflows").glob("*.json"))
    editor.command("Comfy.BrowseTemplates")
    editor.page.get_by_test_id(f"template-workflow-{name}").click()
    expect(editor.status("compile")).to_be_visible()
    assert editor.missing_nodes() == []

    family, sizes = EXAMPLES[name]
    small_models_in_loaders = """id => {
        const graph = app.rootGraph, small = graph.getNodeById(id);
        for (const loader of graph.nodes.filter((node) => node.type.includes("Loader"))) {
            for (const link of loader.outputs.flatMap((output) => output.links ?? []).map((id) => graph.getLink(id))) {
                small.connect(small.findOutputSlot(link.type), graph.getNodeById(link.target_id), link.target_slot);
            }
            graph.remove(loader);
        }
    }"""
    editor.page.evaluate(small_models_in_loaders, editor.add("SmallCheckpoint", 0, 0, family=family))
    for kind, values in sizes.items():
        editor.set(editor.find(kind), **values)
    editor.set(editor.find("KSampler") or editor.find("SagePatchCompare"), steps=2)
    editor.watch_statuses()
    editor.run()

    expect(editor.status("attention")).to_contain_text(re.compile(r"% of \d+ calls"))
    expect(editor.status("compile")).to_contain_text(re.compile(r"Compiled: ([1-9]\d*) of \1 block calls"))
    if family == "wan":  # No other test compiles it.
        expect(editor.status("compile")).to_contain_text(re.compile(r"1 new graph in \d+\.\d s: first use"))
        assert "Compiling 1 of 1, WanAttentionBlock (first use)." in editor.statuses_seen()
    if name.startswith("Compare"):
        expect(editor.status("compare")).to_contain_text(re.compile(r"Latent error: .*PSNR"))
        assert "Timing model B." in editor.statuses_seen()
        editor.page.wait_for_function("app.rootGraph.findNodesByType('SagePatchCompare')[0].imgs?.[0].width === 480")
    else:
        assert list((editor.server.folder / "output").rglob(f"{family}_*.*"))


@pytest.mark.parametrize("saved", sorted(SAVED.glob("*.editor.json")), ids=lambda file: file.name)
def test_a_workflow_saved_by_an_earlier_version_still_runs(editor, saved):
    """Never change these files. A new version adds its own."""
    as_saved = read(saved.with_name(saved.name.replace(".editor.", ".api.")))
    editor.open(read(saved))
    assert editor.missing_nodes() == []
    now = editor.exported()[1]
    for node, details in as_saved.items():
        assert {name: now[node]["inputs"].get(name) for name in details["inputs"]} == details["inputs"]
    outputs = editor.server.outputs_of(as_saved)
    assert [output for output in outputs.values() if "Latent error" in output.get("text", [""])[0]]


def test_the_panel_shows_and_copies_the_doctors_findings(editor):
    with editor.page.expect_response("**/sagepatch/doctor", timeout=600_000) as answer:
        editor.open_panel()
    report, panel = answer.value.json(), editor.page.locator(".sagepatch-doctor")
    expect(panel.locator("article")).to_have_count(len(report["findings"]))
    expect(panel.locator(".sagepatch-findings > p")).to_contain_text(["No problem found", "attention is not in use"])
    expect(native := panel.locator("article[data-level=ok]", has_text="Backend native")).to_be_hidden()
    panel.get_by_text(re.compile(r"^Fine \(\d+\)")).click()
    expect(native.locator("code")).to_have_text("exact", use_inner_text=True)
    assert "`" in report["text"] and "`" not in panel.text_content()
    panel.get_by_role("button", name="Copy").click()
    expect(editor.page.get_by_text("Findings copied").first).to_be_visible()
    assert editor.page.evaluate("navigator.clipboard.readText()").splitlines() == report["text"].splitlines()


@on("pinned-classic", "newest-newer")
def test_a_kjnodes_workflow_switches_to_our_nodes(editor):
    editor.open(read(SAVED / "kjnodes.json"))
    assert sorted(editor.missing_nodes()) == ["PathchSageAttentionKJ", "TorchCompileModelAdvanced"]
    editor.page.get_by_role("button", name=re.compile("View details|See errors", re.IGNORECASE)).first.click()
    editor.page.get_by_role("button", name="Replace All").click()
    editor.page.wait_for_function("app.rootGraph.findNodesByType('SagePatchCompile').length")
    inputs = {node["class_type"]: node["inputs"] for node in editor.exported()[1].values()}
    attention, compiled = inputs["SagePatchAttention"], inputs["SagePatchCompile"]
    assert (attention["backend"], attention["precision"]) == ("sage3", "fast")
    assert [compiled[name] for name in ("scope", "shapes", "mode", "fullgraph")] == [
        "blocks",
        "static",
        "default",
        True,
    ]
    assert compiled["model"] == [str(editor.find("SagePatchAttention")), 0]
    assert inputs["KSampler"]["model"] == [str(editor.find("SagePatchCompile")), 0]
    expect(editor.status("attention")).to_contain_text("sage3 cannot run here: ")


# Stands in for an installed KJNodes, whose nodes ComfyUI then never offers to replace.
INSTALL_KJNODES = """() => {
    const widgets = {
        PathchSageAttentionKJ: ["sage_attention", "allow_compile"],
        TorchCompileModelWanVideoV2: ["backend", "fullgraph", "mode", "dynamic", "compile_transformer_blocks_only"],
    };
    for (const [name, names] of Object.entries(widgets)) {
        const kind = (widget) => (/attention|backend|^mode/.test(widget) ? "STRING" : "BOOLEAN");
        const required = { model: ["MODEL", {}], ...Object.fromEntries(names.map((each) => [each, [kind(each), {}]])) };
        const outputs = { output: ["MODEL"], output_name: ["MODEL"], output_is_list: [false], output_node: false };
        const about = { name, display_name: name, description: "", category: "KJNodes", python_module: "kjnodes" };
        app.registerNodeDef(name, { ...about, ...outputs, input: { required } });
    }
}"""


@on("pinned-classic", "newest-newer")
def test_a_command_switches_installed_kjnodes_also_when_bypassed_or_in_a_subgraph(editor, request):
    editor.page.evaluate(INSTALL_KJNODES)
    request.addfinalizer(editor.reload)
    graph = small_flux(editor)
    sage = editor.add("PathchSageAttentionKJ", 400, 100, sage_attention="sageattn3")
    bypassed = editor.add("PathchSageAttentionKJ", 400, 400, sage_attention="sageattn_qk_int8_pv_fp8_cuda")
    wired = editor.add("PathchSageAttentionKJ", 400, 700)
    theirs = {"fullgraph": True, "mode": "reduce-overhead", "dynamic": True, "compile_transformer_blocks_only": False}
    inner = editor.add("TorchCompileModelWanVideoV2", 800, 100, **theirs)
    editor.wire(wired, allow_compile=(editor.add("PrimitiveBoolean", 0, 800), 0))
    for source, target in itertools.pairwise([graph.source, sage, bypassed, inner, graph.sampler]):
        editor.wire(target, model=(source, 0))
    editor.page.evaluate("id => { app.rootGraph.getNodeById(id).mode = 4; }", bypassed)
    editor.page.evaluate("id => { app.rootGraph.convertToSubgraph(new Set([app.rootGraph.getNodeById(id)])); }", inner)

    editor.command("SagePatch.SwitchNodes")
    expect(editor.toasts()).to_contain_text(f"Switched 3 nodes. A setting of PathchSageAttentionKJ (#{wired}) comes")
    workflow, prompt = editor.exported()
    (saved,) = (node for node in workflow["nodes"] if str(node["id"]) == str(bypassed))
    assert (saved["type"], saved["mode"], saved["widgets_values"][0]) == ("SagePatchAttention", 4, "sage_fp8_cuda")
    compiled = prompt[prompt[str(graph.sampler)]["inputs"]["model"][0]]
    choices = [compiled["inputs"][name] for name in ("scope", "shapes", "mode", "fullgraph", "model")]
    assert compiled["class_type"] == "SagePatchCompile"
    assert choices == ["model", "dynamic", "default", True, [str(sage), 0]]
    attention = prompt[str(sage)]["inputs"]
    assert (attention["backend"], attention["precision"]) == ("sage3", "fast")
    assert attention["model"] == [str(graph.source), 0] and prompt[str(wired)]["class_type"] == "PathchSageAttentionKJ"


@on("pinned-classic", "pinned-newer", "newest-classic", "newest-newer")
def test_from_search_to_reload(editor, request):
    graph = small_flux(editor, "fp16 accumulation")
    attention = editor.add_by_search("Sage Attention Patch", 560, 200)
    compiled = editor.add_by_search("Compile Model", 870, 200)
    editor.wire(attention, model=(graph.source, 0))
    editor.wire(compiled, model=(attention, 0))
    editor.wire(graph.sampler, model=(compiled, 0))
    editor.set(compiled, fp16_accumulation="warn")

    choices = editor.choices(attention, "backend")
    choices.filter(has_text=re.compile(r"^\s*sage3 \(unavailable: .+\)")).click()
    expect(editor.status("attention")).to_contain_text(re.compile("sage3 cannot run here: .+ Set backend to auto."))
    editor.set(attention, backend="triton_int8")

    editor.run()
    expect(editor.status("attention")).to_contain_text("triton_int8: 100% of 4 calls")
    expect(editor.status("attention")).to_contain_text(re.compile(r"Worst error: (?!0\.00)[01]\.\d\d% in \d checked"))
    expect(editor.status("compile")).to_contain_text("Compiled: 4 of 4 block calls")
    expect(editor.status("compile")).to_contain_text(re.compile(r"Whole model: [\d.]+× stock speed"))
    expect(editor.toasts()).to_contain_text("fp16 accumulation is on")

    editor.dismiss_toasts()
    editor.set(graph.sampler, steps=2)
    assert {str(attention), str(compiled)} <= set(editor.run())
    expect(editor.status("attention")).to_contain_text("triton_int8: 100% of 8 calls")
    expect(editor.status("compile")).to_contain_text("Compiled: 8 of 8 block calls")
    expect(editor.status("compile")).to_contain_text("No new graphs")
    expect(editor.toasts()).to_have_count(0)
    for box in editor.page.locator(".sagepatch-status").all():
        assert box.evaluate("box => box.scrollHeight <= box.clientHeight + 1"), "the text is cut off"

    before = editor.exported()[1]
    saved = editor.save_as(request.node.callspec.id)
    assert "triton_int8" in saved and "calls" not in saved and "sagepatch_status" not in saved + json.dumps(before)
    editor.reload()
    expect(editor.status("attention")).to_contain_text("triton_int8: 100% of 8 calls")
    assert editor.exported()[1] == before

    # The real doctor has a test of its own, and takes long.
    finding = {"level": "problem", "title": MARKUP, "detail": MARKUP, "cure": MARKUP}
    answer = {"text": "", "findings": [finding]}
    editor.page.route("**/sagepatch/doctor", lambda route: route.fulfill(json=answer), times=1)
    editor.open_panel()
    expect(editor.page.locator(".sagepatch-doctor article")).to_have_text("problem" + MARKUP * 3)
    expect(editor.page.locator("#planted-markup")).to_have_count(0)
