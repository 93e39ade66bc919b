"""The comparison, KJNodes' workflows, the routes and the help, through the real server without a browser."""

import math
import re

import numpy
import pytest
import torch
from PIL import Image

from sagepatch.attention.backends import BACKENDS
from sagepatch.cli.comfyui import PACK
from sagepatch.cli.errors import CommandError
from sagepatch.cli.harness.workflows import attention_node, compile_node, keep_node, sampling_workflow

TOO_SHORT = "too short to tell the speeds apart"


def comparison(fault="none", family="flux", steps=2, vae=False):
    settings = {"seed": 3, "steps": steps, "cfg": 1, "sampler_name": "euler_ancestral", "scheduler": "simple"}
    wires = {"positive": ["inputs", 0], "negative": ["inputs", 0], "latent_image": ["inputs", 1]}
    sampling = {**settings, **wires, "denoise": 1}
    models = {"model_a": ["loader", 0], "model_b": ["fault", 0], **({"vae": ["loader", 2]} if vae else {})}
    nodes = {
        "loader": ("SmallCheckpoint", {"family": family}),
        "inputs": ("SagePatchRandomInputs", {"name": f"small-{family}"}),
        "fault": ("PlantedFault", {"model": ["loader", 0], "fault": fault}),
        "compare": ("SagePatchCompare", {**models, **sampling}),
        "sampler": ("KSampler", {"model": ["loader", 0], **sampling}),
        "text": ("PreviewAny", {"source": ["compare", 2]}),
    }
    for name, source in {"a": ["compare", 0], "b": ["compare", 1], "stock": ["sampler", 0]}.items():
        nodes[name] = "SaveLatent", {"samples": source, "filename_prefix": name}
        if vae and name != "stock":
            nodes[f"decode {name}"] = "VAEDecode", {"samples": source, "vae": ["loader", 2]}
            nodes[f"picture {name}"] = "PreviewImage", {"images": [f"decode {name}", 0]}
    return {name: {"class_type": kind, "inputs": inputs} for name, (kind, inputs) in nodes.items()}


def text_of(server, workflow):
    return server.outputs_of(workflow)["compare"]["text"][0]


def figure(text, pattern):
    return float(re.search(pattern.replace("#", r"(\d+\.\d+)"), text)[1])


def pictures(server, output, key="images"):
    files = [server.folder / "temp" / image["filename"] for image in output[key]]
    return numpy.stack([numpy.asarray(Image.open(file)) for file in files]) / 255


def test_a_model_against_itself_has_no_error(server):
    outputs = server.outputs_of(comparison(vae=True))
    text = outputs["compare"]["text"][0]
    assert "Latent error: 0%." in text and "MAE 0.000000, PSNR infinite, cosine 1.000000" in text and TOO_SHORT in text
    assert outputs["text"]["text"] == [text]
    stock = server.saved_latent(outputs["stock"])
    assert stock.std() > 0.1 and all(torch.equal(server.saved_latent(outputs[name]), stock) for name in "ab")


@pytest.mark.parametrize(("family", "frames"), [("flux", 1), ("wan", 5)])
def test_a_planted_difference_is_measured(server, family, frames):
    outputs = server.outputs_of(comparison("result 5% larger", family, vae=True))
    text = outputs["compare"]["text"][0]
    assert "Latent error: 5.000% of A." in text
    torch.testing.assert_close(server.saved_latent(outputs["b"]), 1.05 * server.saved_latent(outputs["a"]))

    # From the host's own decoding, saved with 8 bits.
    a, b = (pictures(server, outputs[f"picture {name}"]) for name in "ab")
    assert len(a) == frames
    assert figure(text, "MAE #") == pytest.approx(abs(a - b).mean(), rel=0.03)
    assert figure(text, "PSNR #") == pytest.approx(-10 * math.log10(((a - b) ** 2).mean()), abs=0.5)
    cosine = (a * b).sum() / numpy.linalg.norm(a) / numpy.linalg.norm(b)
    assert 1 - figure(text, "cosine #") == pytest.approx(1 - cosine, rel=0.15)
    left, middle, right = numpy.split(pictures(server, outputs["compare"], "sagepatch_strips"), 3, axis=2)
    assert numpy.array_equal(left, a) and numpy.array_equal(middle, b)
    assert right.mean() > 0.02 and abs(right - (8 * abs(a - b)).clip(max=1)).max() <= 9 / 255


def with_guiders(workflow):
    """The same comparison in the form of SamplerCustomAdvanced."""
    inputs = workflow["compare"]["inputs"]
    prompts = {name: inputs[name] for name in ("positive", "negative", "cfg")}
    schedule = {name: inputs[name] for name in ("scheduler", "steps", "denoise")}
    wires = {name: [name, 0] for name in ("noise", "guider_a", "guider_b", "sigmas")}
    nodes = {
        "noise": ("RandomNoise", {"noise_seed": inputs["seed"]}),
        "method": ("KSamplerSelect", {"sampler_name": inputs["sampler_name"]}),
        "sigmas": ("BasicScheduler", {"model": inputs["model_a"], **schedule}),
        **{f"guider_{side}": ("CFGGuider", {"model": inputs[f"model_{side}"], **prompts}) for side in "ab"},
        "compare": ("SagePatchCompareGuiders", {**wires, "sampler": ["method", 0], "latent_image": ["inputs", 1]}),
    }
    return workflow | {name: {"class_type": kind, "inputs": inputs} for name, (kind, inputs) in nodes.items()}


def test_the_form_with_guiders_gives_the_same_latents(server):
    outputs = server.outputs_of(with_guiders(comparison("result 5% larger", steps=3)))
    assert "Latent error: 5.000% of A." in outputs["compare"]["text"][0]
    assert torch.equal(server.saved_latent(outputs["a"]), server.saved_latent(outputs["stock"]))


def test_a_slower_model_is_told_apart(server):
    text = text_of(server, comparison("0.4 s a step", steps=4))
    assert figure(text, "A: # ms") < 400 <= figure(text, "B: # ms") < 800
    ratio = figure(text, "B: # ms") / figure(text, "A: # ms")
    assert figure(text, "A is #× as fast as B") == pytest.approx(ratio, rel=0.03)


def test_a_models_own_peak_of_memory_is_found(server):
    """VRAM where there is a GPU."""
    text = text_of(server, comparison("half a GiB more", steps=1))
    assert ("peak VRAM" if torch.cuda.is_available() else "peak RAM") in text and TOO_SHORT in text
    assert figure(text, r"A: .*\(# for") < 0.1 and figure(text, r"B: .*\(# for") == pytest.approx(0.5, abs=0.1)


def test_a_broken_result_is_named(server):
    assert "NaN or infinity in B." in text_of(server, comparison("result is NaN", vae=True))


@pytest.mark.parametrize("form", [dict, with_guiders])
@pytest.mark.parametrize(("a", "b"), [("flux", "wan"), ("wan", "flux")])
def test_models_of_two_families_are_refused(server, form, a, b):
    other = {"class_type": "SmallCheckpoint", "inputs": {"family": b}}
    with pytest.raises(CommandError, match="Connect two models of one family"):
        server.outputs_of({**form(comparison(family=a)), "fault": other})


def run_with(server, *patches):
    """As scripts write a prompt, with no `_meta`."""
    return server.run(sampling_workflow("small-wan", patches))


def test_kjnodes_auto_is_ours_and_its_disabled_installs_nothing(server):
    stock = run_with(server)
    assert run_with(server, ("PathchSageAttentionKJ", {"sage_attention": "auto"}), keep_node()).attention["calls"]
    disabled = run_with(server, ("PathchSageAttentionKJ", {"sage_attention": "disabled", "allow_compile": False}))
    assert disabled.attention == {} and torch.equal(disabled.latent, stock.latent)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("sageattn_qk_int8_pv_fp16_cuda", "sage_fp16_cuda"),
        ("sageattn_qk_int8_pv_fp16_triton", "sage_fp16_triton"),
        ("sageattn_qk_int8_pv_fp8_cuda", "sage_fp8_cuda"),
        ("sageattn_qk_int8_pv_fp8_cuda++", "sage_fp8_cuda++"),
        ("sageattn3", "sage3"),
        ("sageattn3_per_block_mean", "sage3"),
    ],
)
def test_kjnodes_kernels_are_unlisted_aliases(server, theirs, ours):
    listed = server.request("/object_info/SagePatchAttention")["SagePatchAttention"]["input"]["required"]
    assert theirs not in listed["backend"][1]["options"]
    patch = "PathchSageAttentionKJ", {"sage_attention": theirs}
    if server.request("/sagepatch/backends")[ours]["problems"]:
        with pytest.raises(CommandError, match=re.escape(f"Backend `{ours}` cannot run here")):
            run_with(server, patch)
    else:
        report = run_with(server, patch).attention
        assert ours in [*report["calls"], *(entry["backend"] for entry in report["passed_over"])]


def kj_compile(dynamic, mode, **more):
    return {"backend": "inductor", "fullgraph": True, "mode": mode, "dynamic": dynamic, **more}


BLOCKS, WHOLE = ({"compile_transformer_blocks_only": only, "dynamo_cache_size_limit": 64} for only in (True, False))
RETIRED = ["ModelWanVideo", "ModelFluxAdvanced", "ModelQwenImage", "ModelHyVideo", "LTXModel", "CosmosModel"]


@pytest.mark.parametrize(
    ("kind", "theirs", "expected"),
    [
        ("ModelAdvanced", kj_compile("false", "default", **BLOCKS), "blocks static default True"),
        ("ModelAdvanced", kj_compile("true", "max-autotune", **WHOLE), "model dynamic max-autotune-no-cudagraphs True"),
        ("ModelAdvanced", kj_compile("auto", "reduce-overhead", **BLOCKS), "blocks auto default True"),
        ("ModelWanVideoV2", kj_compile(True, "default", **WHOLE), "model dynamic default True"),
        ("ModelFluxAdvancedV2", kj_compile(False, "reduce-overhead", double_blocks=True), "blocks static default True"),
        ("ModelWanVideo", kj_compile(False, "reduce-overhead", **BLOCKS), "blocks auto default False"),
        *((kind, {}, "blocks auto default False") for kind in RETIRED),
    ],
)
def test_kjnodes_compile_choices_become_ours(server, kind, theirs, expected):
    workflow = {
        "loader": {"class_type": "SagePatchRandomModel", "inputs": {"name": "small-wan"}},
        "theirs": {"class_type": f"TorchCompile{kind}", "inputs": {**theirs, "model": ["loader", 0]}},
        "options": {"class_type": "ShowCompileOptions", "inputs": {"model": ["theirs", 0]}},
    }
    assert server.outputs_of(workflow)["options"]["text"] == [expected]


@pytest.mark.parametrize(
    ("patch", "refusal"),
    [
        (attention_node(backend="sage9"), "Unknown backend 'sage9'"),
        (compile_node(scope="layers"), "Unknown scope 'layers'"),
        (compile_node(shapes="any"), "Unknown shapes 'any'"),
        (compile_node(scope="blocks", mode="fastest"), "Unknown mode 'fastest'"),
    ],
)
def test_other_unlisted_values_are_refused_before_the_run(server, patch, refusal):
    with pytest.raises(CommandError, match=f"refused /prompt.*{refusal}"):
        run_with(server, patch)


def test_routes_only_read(server):
    backends = server.request("/api/sagepatch/backends")
    assert list(backends) == list(BACKENDS) and backends["native"] == {"problems": []}
    for route in ("backends", "doctor"):
        with pytest.raises(CommandError, match="405"):
            server.request(f"/sagepatch/{route}", {})


def test_every_input_has_a_tooltip_and_every_node_a_help_page(server):
    nodes = {name: node for name, node in server.request("/object_info").items() if node["category"] == "SagePatch"}
    assert len(nodes) >= 4
    for name, node in nodes.items():
        assert node["display_name"] in (PACK / "web" / "docs" / f"{name}.md").read_text(encoding="utf-8")
        for details in {**node["input"]["required"], **node["input"].get("optional", {})}.values():
            assert details[1].get("tooltip"), name
