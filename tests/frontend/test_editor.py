"""The pack in the real front end. One file, so that one worker's server, browser and compiled graphs serve it all.

Set SAGEPATCH_SCREENSHOTS to a folder to keep a picture of each test's end.
"""

import io
import itertools
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image, ImageChops
from playwright.sync_api import expect

SAVED = Path(__file__).with_name("saved")
SEEDS = itertools.count(1)  # So that the host's cache never answers in a sampler's place.
MARKUP = '<img src="" id="planted-markup"><b>bold</b>'


def on(*editors):
    return pytest.mark.parametrize("editor", editors, indirect=True)


BOTH_FRONT_ENDS = on("pinned-classic", "newest-newer")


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
    expect(editor.status("attention")).to_contain_text("After a run")


def in_a_subgraph(editor, *nodes):
    script = (
        """ids => app.rootGraph.convertToSubgraph(new Set(ids.map((id) => app.rootGraph.getNodeById(id)))).node.id"""
    )
    return editor.page.evaluate(script, nodes)


def replay(editor, *reports):
    """Runs a node that publishes each (node, kind, name) of the reports that were recorded on a GPU."""
    node = editor.find("RecordedReports") or editor.add("RecordedReports", 1200, 0)
    editor.set(node, reports=json.dumps(reports))
    editor.run()


@BOTH_FRONT_ENDS
def test_reports_from_a_gpu_lead_with_the_verdict(editor):
    recorded = read(SAVED / "gpu-reports.json")
    attention, compiled = editor.add("SagePatchAttention", 0, 100), editor.add("SagePatchCompile", 500, 100)
    lead = {kind: editor.status(kind).locator(".sagepatch-lines > div") for kind in ("attention", "compile")}

    replay(editor, *((node, kind, "gain") for node, kind in ((attention, "attention"), (compiled, "compile"))))
    verdict = recorded["gain"]["attention"]["verdict"]
    said = (
        f"{verdict['speed_up']:.1f}× faster: {verdict['ms'] / 1000:.2f} s a step, was {verdict['stock_ms'] / 1000:.2f}."
    )
    expect(lead["attention"]).to_have_text([said])
    expect(kernel := editor.status("attention").get_by_text(re.compile("triton_fp8: 50% of"))).to_be_hidden()
    editor.status("attention").get_by_text("Details").click()
    expect(kernel).to_be_visible()

    replay(editor, *((node, kind, "no gain") for node, kind in ((attention, "attention"), (compiled, "compile"))))
    # In the run that gave the patch's report, Compile Model gained.
    no_gain, why = "No gain from this node, so it stepped aside.", re.compile(r"call takes \d+ ms with it and \d+ ms")
    expect(lead["attention"]).to_contain_text([no_gain, why, "longer videos gain more"])
    expect(lead["compile"]).to_contain_text(["No gain here, so ComfyUI runs as usual.", why, "Compiling gains most"])
    expect(editor.toasts()).to_have_count(0)

    replay(editor, (attention, "attention", "no gain"), (attention, "attention", "gain"))
    expect(lead["attention"]).to_have_text([f"Sampler 2: {said}", f"Sampler 1: {no_gain}"])

    replay(editor, (attention, "attention", "sparse"))
    expect(lead["attention"]).to_contain_text(
        ["Sparse attention skipped 10% in 100 calls, at worst 13% off.", "Compare"]
    )

    replay(editor, (attention, "attention", "redone"))
    expect(lead["attention"].last).to_contain_text(re.compile(r"triton_fp8 .+ in block \d.+ Redone with"))
    expect(editor.toasts()).to_contain_text("redid a layer")
    expect(lead["compile"].first).to_have_text("Not used in this run.")


@on("pinned-classic", "pinned-newer", "newest-classic", "newest-newer")
def test_the_verdict_shows_on_a_subgraph(editor):
    attention, compiled = editor.add("SagePatchAttention", 0, 100), editor.add("SagePatchCompile", 500, 100)
    outer = in_a_subgraph(editor, attention, compiled)
    inner = editor.page.evaluate("id => app.rootGraph.getNodeById(id).subgraph.nodes.map((node) => node.id)", outer)
    replay(editor, (f"{outer}:{inner[0]}", "attention", "gain"), (f"{outer}:{inner[1]}", "compile", "gain"))
    editor.expect_badge(outer, r"SagePatch: [\d.]+× faster: [\d.]+ s a step, was [\d.]+\.\s*$")
    assert "sagepatch_status" not in json.dumps(editor.exported()) and "faster" not in json.dumps(editor.exported())
    expect(editor.toasts()).to_have_count(0)

    replay(editor)
    editor.expect_badge(outer, "SagePatch: Not used in this run.")


@BOTH_FRONT_ENDS
def test_the_launch_flag_tells_its_verdict_once(editor):
    for samplers in (1, 2):
        replay(editor, *[(None, "attention", "gain")] * samplers)
        expect(editor.toasts()).to_have_text(re.compile(r"--use-sage-attention\s*[\d.]+× faster: "))


@BOTH_FRONT_ENDS
def test_a_status_belongs_to_one_run(editor):
    graph, status = patched_flux(editor), editor.status("attention")
    editor.run()
    expect(status).to_contain_text("100% of 4 calls")
    first_run = editor.exported()[0]

    for fault, ending, said in (
        ("fails", "error", "This run failed."),
        ("is cancelled", "interrupted", "was cancelled."),
    ):
        editor.set(graph.source, fault=fault)
        editor.run(f"execution_{ending}")
        expect(status).to_have_text(re.compile(f"{said}$"))
        editor.page.keyboard.press("Escape")

    editor.set(graph.source, fault="none")
    editor.set(graph.attention, exact_blocks="0 -1")
    editor.run("execution_error")
    expect(status).to_contain_text('exact_blocks has "-1", but blocks are counted from 0 to 3')
    editor.page.keyboard.press("Escape")

    editor.set(graph.attention, exact_blocks="")
    editor.set(graph.sampler, steps=2)
    editor.run()
    expect(status).to_contain_text("100% of 8 calls")
    editor.wire(graph.sampler, model=(graph.source, 0))
    editor.run()
    expect(status).to_contain_text("Not used in this run.")

    for _ in range(2):  # The second time the editor reuses that picture's tab.
        editor.page.evaluate("workflow => app.loadGraphData(workflow, true, true, 'first picture')", first_run)
        expect(status).to_contain_text("After a run")
        editor.set(graph.sampler, seed=next(SEEDS))
        editor.run()
        expect(status).to_contain_text("100% of 4 calls")


@BOTH_FRONT_ENDS
@pytest.mark.parametrize("loss", ["reload", "connection"])
def test_a_run_that_was_not_watched_to_its_end_has_no_figures(editor, loss):
    graph, status = patched_flux(editor, "0.4 s a step"), editor.status("attention")
    editor.run()
    editor.set(graph.sampler, steps=8)
    editor.page.get_by_test_id("queue-button").click()
    expect(status).to_have_text(re.compile("^Running…Last run: "))
    editor.reload() if loss == "reload" else editor.page.evaluate("app.api.socket.close()")
    while editor.server.request("/queue")["queue_running"]:
        editor.page.wait_for_timeout(200)
    expect(status).to_contain_text("After a run")


def test_a_backend_that_is_not_installed(editor):
    editor.add("SagePatchAttention", 400, 100, backend="sage")
    said = "sage cannot run here: sageattention is not installed; install a SageAttention build .+ Set backend to auto."
    expect(editor.status("attention")).to_have_text(re.compile(said))


@BOTH_FRONT_ENDS
def test_compare_wipes_between_pictures_that_belong_to_its_run(editor):
    loader = editor.add("SmallCheckpoint", 0, 0, family="wan")
    changed = editor.add("PlantedFault", 0, 200, fault="result 5% larger")
    inputs = editor.add("SagePatchRandomInputs", 0, 400, name="small-wan")
    compare = editor.add("SagePatchCompare", 500, -100, steps=1, cfg=1)
    editor.wire(changed, model=(loader, 0))
    wires = {"positive": (inputs, 0), "negative": (inputs, 0), "latent_image": (inputs, 1)}
    editor.wire(compare, model_a=(loader, 0), model_b=(changed, 0), vae=(loader, 2), **wires)
    editor.watch_statuses()
    editor.run()
    status = editor.status("compare")
    expect(status).to_contain_text(re.compile(r"Latent error: 5\.000% .*PSNR"))
    assert "Timing model B." in editor.statuses_seen()
    expect(status.locator(".sagepatch-label:visible")).to_have_text(["B", "A"])
    stage, looks = status.locator(".sagepatch-stage"), []
    for name, value in (("Wipe", "100"), ("Wipe", "0"), ("Frame", "4")):
        status.get_by_label(name).fill(value)
        stage.evaluate("stage => Promise.all([...stage.querySelectorAll('img')].map((img) => img.decode()))")
        looks.append(
            Image.open(io.BytesIO(stage.screenshot())).convert("RGB").resize((100, 100)).crop((20, 20, 80, 80))
        )
    assert all(ImageChops.difference(*pair).getbbox() for pair in itertools.pairwise(looks))
    assert stage.evaluate("stage => stage.offsetWidth") > 450

    editor.page.evaluate(
        "id => { const node = app.rootGraph.getNodeById(id); node.disconnectInput(node.findInputSlot('vae')); }",
        compare,
    )
    editor.set(changed, fault="none")
    editor.run()
    expect(status).to_contain_text("The latents are identical")
    expect(editor.page.locator("img[src*='/view?']:visible")).to_have_count(0)
    assert not editor.page.evaluate("id => app.rootGraph.getNodeById(id).imgs?.length", compare)


@BOTH_FRONT_ENDS
def test_a_long_status_stays_in_its_node_and_off_the_one_below(editor):
    attention = editor.add("SagePatchAttention", 0, 0)
    height = editor.page.evaluate("id => app.rootGraph.getNodeById(id).size[1]", attention)
    below = editor.add("KSampler", 0, height + 90)
    replay(editor, (attention, "attention", "redone"))
    editor.status("attention").get_by_text("Details").dispatch_event("click")
    box = editor.status("attention")
    editor.page.wait_for_function("box => box.scrollHeight > box.clientHeight + 20", arg=box.element_handle())
    editor.page.wait_for_timeout(500)
    script = """([upper, lower]) => {
        const [one, other] = [upper, lower].map((id) => app.rootGraph.getNodeById(id));
        const onPage = (y) => app.canvasPosToClientPos([0, y])[1];
        return [onPage(one.pos[1] + one.size[1]), onPage(other.pos[1] - LiteGraph.NODE_TITLE_HEIGHT)];
    }"""
    foot, next_title = editor.page.evaluate(script, [attention, below])
    assert box.evaluate("box => box.getBoundingClientRect().bottom") <= foot + 1 <= next_title


@BOTH_FRONT_ENDS
def test_the_words_that_people_search_for(editor):
    editor.double_click(700, 400)
    dialog = editor.page.get_by_role("dialog")
    for words in ("sage", "torch compile", "flash", "triton", "faster"):
        dialog.locator("input[type=text]").first.fill("KSampler")
        expect(dialog.get_by_role("option").first).to_contain_text("KSampler")
        dialog.locator("input[type=text]").first.fill(words)
        expected = "Compile Model" if "compile" in words else "Sage Attention Patch"
        expect(dialog.get_by_role("option").first).to_contain_text(expected, timeout=10_000)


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


@BOTH_FRONT_ENDS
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


@BOTH_FRONT_ENDS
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
    in_a_subgraph(editor, inner)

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
    editor.command("Comfy.Undo")
    assert editor.exported()[1][str(sage)]["class_type"] == "PathchSageAttentionKJ"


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
    expect(editor.status("compile")).to_contain_text(re.compile(r"[\d.]+ s a step, was [\d.]+"))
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
    expect(editor.status("attention")).to_contain_text("After a run")
    assert editor.exported()[1] == before

    # The real doctor has a test of its own, and takes long.
    finding = {"level": "problem", "title": MARKUP, "detail": MARKUP, "cure": MARKUP}
    answer = {"text": "", "findings": [finding]}
    editor.page.route("**/sagepatch/doctor", lambda route: route.fulfill(json=answer), times=1)
    editor.open_panel()
    expect(editor.page.locator(".sagepatch-doctor article")).to_have_text("problem" + MARKUP * 3)
    expect(editor.page.locator("#planted-markup")).to_have_count(0)
