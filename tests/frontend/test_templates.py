"""The example workflows, as ComfyUI's template browser offers them."""

import itertools
import json
import re
from dataclasses import dataclass
from pathlib import Path

import av
import pytest
from playwright.sync_api import expect

from sagepatch.cli.comfyui import PACK

FOLDER, SAVED = PACK / "example_workflows", Path(__file__).with_name("saved")
FOLDERS_OF_FILES = {
    "ckpt_name": "checkpoints",
    "clip_name": "text_encoders",
    "clip_name1": "text_encoders",
    "clip_name2": "text_encoders",
    "lora_name": "loras",
    "model_name": "latent_upscale_models",
    "text_encoder": "text_encoders",
    "unet_name": "diffusion_models",
    "vae_name": "vae",
}
ROOM_BELOW = {"SagePatchAttention": 140, "SagePatchCompile": 140, "SagePatchCompare": 700}
TITLE_HEIGHT = 30


@dataclass(frozen=True)
class Example:
    checkpoint: str  # The small checkpoint, which stands in for all that `parts` leaves out.
    parts: dict  # A node and its values for each kind of loader output.
    values: dict  # Small sizes and few steps, for every node of a type.
    saves: str | None  # The start of the file's name.
    shows: tuple = ()  # Its width, height and frames, and its sound tracks.


def small(model, with_vaes=False):
    parts = {"MODEL": ("SmallModel", {"family": model})}
    if with_vaes:
        parts |= {"VAE": ("SmallVae", {"family": model}), "audio VAE": ("SmallVae", {"family": f"{model} audio"})}
    return parts


SQUARE, LARGER, TWO_STEPS = {"width": 64, "height": 64}, {"width": 160, "height": 160}, {"steps": 2}
CLIP = {**SQUARE, "length": 5}
EXAMPLES = {
    "Flux with SagePatch": Example(
        "flux", {}, {"EmptySD3LatentImage": LARGER, "KSampler": TWO_STEPS}, "flux", (160, 160, 1, 0)
    ),
    "Compare speed and quality": Example(
        "flux", {}, {"EmptySD3LatentImage": LARGER, "SagePatchCompare": TWO_STEPS}, None
    ),
    "Wan with SagePatch": Example(
        "wan", {}, {"EmptyHunyuanLatentVideo": CLIP, "KSampler": TWO_STEPS}, "wan", (64, 64, 5, 0)
    ),
    "SDXL with SagePatch": Example(
        "sdxl", {}, {"EmptyLatentImage": SQUARE, "KSampler": TWO_STEPS}, "sdxl", (64, 64, 1, 0)
    ),
    "Z-Image with SagePatch": Example(
        "flux", small("z-image"), {"EmptySD3LatentImage": SQUARE, "KSampler": TWO_STEPS}, "z-image", (64, 64, 1, 0)
    ),
    "MiniMax H3 with SagePatch": Example(
        "flux",
        small("h3", with_vaes=True),
        {"MiniMaxH3ImageToVideo": CLIP, "BasicScheduler": TWO_STEPS},
        "h3",
        (64, 64, 5, 1),
    ),
    "LTX-2 with SagePatch": Example(
        "flux",
        {**small("ltx-2", with_vaes=True), "LATENT_UPSCALE_MODEL": ("SmallUpscaler", {})},
        {
            "EmptyLTXVLatentVideo": {**SQUARE, "length": 9},
            "LTXVEmptyLatentAudio": {"frames_number": 9},
            "LTXVScheduler": TWO_STEPS,
        },
        "ltx-2",
        (128, 128, 9, 1),
    ),
    "Wan 2.2 with SagePatch": Example(
        "wan", small("wan-2.2"), {"EmptyHunyuanLatentVideo": CLIP}, "wan-2.2", (64, 64, 5, 0)
    ),
}


def read(file):
    return json.loads(file.read_text(encoding="utf-8"))


def files_of(node):
    return {name: value for name, value in node["inputs"].items() if str(value).endswith(".safetensors")}


def open_template(editor, name):
    editor.command("Comfy.BrowseTemplates")
    editor.page.get_by_test_id(f"template-workflow-{name}").click()
    editor.page.wait_for_function("name => app.extensionManager.workflow.activeWorkflow.filename === name", arg=name)
    assert editor.missing_nodes() == []


def zoom_in(editor):
    """A template opens fitted to the window, and the canvas shows no text on a large one."""
    script = """() => {
        Object.assign(app.canvas.ds, { scale: 0.7, offset: [110, 220] });
        app.canvas.setDirty(true, true);
    }"""
    editor.page.evaluate(script)


def assert_every_file_is_offered(editor):
    workflow, prompt = editor.exported()
    for node in workflow["nodes"]:
        files = files_of(prompt.get(str(node["id"]), {"inputs": {}}))
        links = node["properties"].get("models", [])
        assert {link["name"]: link["directory"] for link in links} == {
            file: FOLDERS_OF_FILES[widget] for widget, file in files.items()
        }
        for link in links:
            assert re.fullmatch(rf"https://huggingface\.co/\S+/resolve/\S+/{re.escape(link['name'])}", link["url"])
    files = {file for node in prompt.values() for file in files_of(node).values()}
    editor.page.get_by_test_id("error-overlay-see-errors").click()
    buttons = editor.page.get_by_test_id("missing-model-download")
    expect(buttons).to_have_count(len(files))
    assert {button.get_attribute("aria-label") for button in buttons.all()} == {f"Download {file}" for file in files}
    editor.page.evaluate("app.extensionManager.setting.set('Comfy.RightSidePanel.IsOpen', false)")


def assert_both_nodes_come_before_every_sampler(prompt):
    def chain(node):
        source = node["inputs"].get("guider") or node["inputs"].get("model") or node["inputs"].get("model_b")
        return [node["class_type"], *(chain(prompt[source[0]]) if source else [])]

    chains = [chain(node) for node in prompt.values() if "latent_image" in node["inputs"]]
    assert chains and all({"SagePatchAttention", "SagePatchCompile"} <= set(kinds) for kinds in chains), chains


def use_small_models(editor, example):
    rewire = """([from, slot, to]) => {
        const graph = app.rootGraph, small = graph.getNodeById(to);
        for (const link of graph.getNodeById(from).outputs[slot].links.map((id) => graph.getLink(id))) {
            const output = small.outputs.findIndex((output) => output.type === link.type);
            small.connect(output, graph.getNodeById(link.target_id), link.target_slot);
        }
    }"""
    workflow, checkpoint = editor.exported()[0], editor.add("SmallCheckpoint", -800, 0, family=example.checkpoint)
    for node in workflow["nodes"]:
        editor.set(node["id"], **example.values.get(node["type"], {}))
    for loader in (node for node in workflow["nodes"] if "Loader" in node["type"]):
        is_audio = "audio" in f"{loader['type']} {loader['widgets_values'][0]}".lower()
        for slot, output in enumerate(loader["outputs"]):
            if not output["links"]:
                continue
            part = example.parts.get("audio VAE" if is_audio and output["type"] == "VAE" else output["type"])
            if loader["type"] == "LoraLoaderModelOnly":
                stand_in = editor.add("SmallLora", -800, 0)
                editor.wire(stand_in, model=editor.exported()[1][str(loader["id"])]["inputs"]["model"])
            else:
                stand_in = editor.add(part[0], -800, 0, **part[1]) if part else checkpoint
            editor.page.evaluate(rewire, [loader["id"], slot, stand_in])
        editor.page.evaluate("id => app.rootGraph.remove(app.rootGraph.getNodeById(id))", loader["id"])


def contents_of(file):
    with av.open(file) as media:
        frames = [frame.to_ndarray(format="rgb24") for frame in media.decode(video=0)]
        assert all(frame.std() > 0 for frame in frames), "a frame is blank"
        return frames[0].shape[1], frames[0].shape[0], len(frames), len(media.streams.audio)


def test_every_example_is_tested_and_has_a_thumbnail():
    for extension in ("json", "jpg"):
        assert sorted(file.stem for file in FOLDER.glob(f"*.{extension}")) == sorted(EXAMPLES)


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_leaves_room_for_the_statuses(name):
    def extent(node):
        (x, y), (width, height) = node["pos"], node["size"]
        return (x, x + width), (y - TITLE_HEIGHT, y + height + ROOM_BELOW.get(node["type"], 0))

    for one, other in itertools.combinations(read(FOLDER / f"{name}.json")["nodes"], 2):
        apart = any(a[1] <= b[0] or b[1] <= a[0] for a, b in zip(extent(one), extent(other), strict=True))
        assert apart, (one["type"], other["type"])


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_opens_from_the_templates_and_runs(editor, name):
    example = EXAMPLES[name]
    open_template(editor, name)
    assert_every_file_is_offered(editor)
    prompt = editor.exported()[1]
    assert_both_nodes_come_before_every_sampler(prompt)

    use_small_models(editor, example)
    zoom_in(editor)
    editor.run()
    pairs = sum(node["class_type"] == "SagePatchCompile" for node in prompt.values())
    expect(editor.status("attention")).to_contain_text([re.compile(r"% of \d+ calls")] * pairs)
    expect(editor.status("compile")).to_contain_text([re.compile(r"Compiled: ([1-9]\d*) of \1 block calls")] * pairs)
    if example.saves:
        assert contents_of(max((editor.server.folder / "output").rglob(f"{example.saves}_0*"))) == example.shows


@pytest.mark.parametrize("name", read(SAVED / "example_inputs.json"))
def test_an_earlier_example_opens_with_its_values(editor, name):
    """Both the copy that a user kept and today's. Never change the saved files."""
    kept, inputs = read(SAVED / "examples" / f"{name}.json"), read(SAVED / "example_inputs.json")[name]
    for workflow in (kept, read(FOLDER / f"{name}.json")):
        editor.open(workflow)
        opened, prompt = editor.exported()
        assert prompt.keys() == inputs.keys()
        for number, node in inputs.items():
            assert prompt[number]["class_type"] == node["class_type"]
            assert {key: prompt[number]["inputs"].get(key) for key in node["inputs"]} == node["inputs"]
        # The prompt leaves out notes, and what a seed does after a run.
        values = {str(node["id"]): node.get("widgets_values") for node in opened["nodes"]}
        for node in kept["nodes"]:
            if before := node.get("widgets_values"):
                assert values[str(node["id"])][: len(before)] == before
