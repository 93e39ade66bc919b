"""Sparse attention: in the interpreter on few tokens, and on a GPU in each form that it runs."""

import pytest
import torch

from sagepatch.attention import attend, recording, selection
from sagepatch.attention.backends import SPARSE
from sagepatch.attention.backends.base import Candidate
from sagepatch.attention.call import Call
from sagepatch.attention.checking import Sample
from sagepatch.attention.kernels import launch as dense_launch
from sagepatch.attention.kernels.reference import reference_attention, worst_head_error
from sagepatch.attention.precision import Precision
from sagepatch.attention.run import Run
from sagepatch.attention.sparsity import launch, thinning
from sagepatch.attention.sparsity.budgets import AIM, LEVEL, MENDED, SHARE, Budgets
from support.tensors import DEVICE, error, like_a_picture, qkv

ON_GPU = DEVICE.type == "cuda"
TOKENS, SHORT = (16_500, 5000) if ON_GPU else (1100, 700)
FAST, BALANCED = (precision.bound(torch.bfloat16) for precision in (Precision.fast, Precision.balanced))
FORMS = ["portable", *["mma"] * ON_GPU, *["hopper"] * (ON_GPU and torch.cuda.get_device_capability() == (9, 0))]


@pytest.fixture(params=FORMS, scope="module")
def form(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "form_for", lambda call: request.param)
        selection.forget()
        yield request.param
    selection.forget()


def run_of(*calls, backend="triton_sparse", precision="fast"):
    """Without the checks that every backend has, so that only sparse attention's own audit stands behind a result."""
    with recording(checks=False) as report:
        return [attend(*call, backend=backend, precision=precision) for call in calls], report


def direct(form, q, k, v, mask=None, alarm=None, **options):
    budgets = Budgets.fresh(q)._replace(**options)
    return launch.sparse_attention(Call(q, k, v, mask, None, alarm=alarm), form, budgets), budgets.words


def row_errors(out, q, k, v, rows):
    exact, _ = reference_attention(q[:, rows], k, v)
    return (out[:, rows] - exact).norm(dim=3) / exact.norm(dim=3)


def with_a_decoy(tokens):
    """Every row depends on one plain-looking key, while the tiles' mean keys all point to a cluster of others."""
    q, k, v = qkv(tokens, tokens, heads=1)
    q[..., 0], k[..., 0], k[:, 0] = 400, 0, k[:, 0] / 2
    k[:, 0, :, 0], k[:, 1::4, :, 0], k[:, 1::4, :, 1] = 3, 2, 8
    return q, k, v


def test_it_skips_work_says_how_much_and_repeats_its_bits(form):
    inputs = like_a_picture(TOKENS)
    (first,), report = run_of(inputs)
    found = report.as_data()["sparse"]
    assert report.calls_by_backend() == {"triton_sparse": 1}
    assert found["skipped"] > (0.5 if ON_GPU else 0.1) and not found["redone_heads"]
    assert found["worst_error"] == pytest.approx(error(first, *inputs), rel=0.3) and found["worst_error"] < AIM
    assert f"skipped {found['skipped']:.0%} of the work in 1 calls" in report.as_text()
    assert torch.equal(first, run_of(inputs)[0][0])


def test_summaries_stand_for_the_tiles_that_are_left_out(form):
    q, k, v = like_a_picture(TOKENS)
    out, words = direct(form, q / 8, k, v, forced_share=0.1)  # Most of the mass is then in those.
    assert words[..., SHARE] < 0.6 and error(out, q / 8, k, v) < AIM


def test_the_mma_kernels_own_source_takes_lists_and_summaries(mma_anywhere):
    q, k, v = like_a_picture(SHORT)
    out, words = direct("mma", q / 8, k, v, forced_share=0.1)
    assert words[..., SHARE] < 0.7 and error(out, q / 8, k, v) < AIM


def test_a_diffuse_head_keeps_every_tile_and_equals_the_dense_kernel(form):
    q, k, v = qkv(TOKENS, TOKENS, heads=1)
    out, words = direct(form, q, k, v)
    dense, _ = dense_launch.quantised_attention(Call(q, k, v, None, None), *launch.FORMS[form])
    assert words[..., SHARE] == 1 and error(out, q, k, v) < 1.1 * error(dense, q, k, v) < 1.1 * BALANCED
    assert direct(form, q, k, v + 1)[1][..., SHARE] == 1  # Though the offset would hide the error.


@pytest.mark.parametrize("size", [1.0, 3.0])
def test_a_few_rows_keep_the_one_distant_key_that_each_depends_on(form, size):
    """At size 1, neither those queries nor their keys are longer than the rest."""
    q, k, v = like_a_picture(TOKENS)
    rows, keys = torch.randperm(TOKENS)[:24].view(2, 12)
    lone = torch.nn.functional.normalize(torch.randn(1, 12, 1, 64), dim=3).to(k) * k.float().norm(dim=3).mean()
    q[:, rows], k[:, keys] = lone.to(q), (lone * size).to(k)
    assert worst_head_error(reference_attention(q[:, rows], k, v)[0], v[:, keys]) < FAST
    out, words = direct(form, q, k, v)
    assert words[..., SHARE] < 0.9 and row_errors(out, q, k, v, rows).max() < 2 * BALANCED


def test_more_lone_keys_than_the_outliers_that_stay_exact(form):
    tokens = max(TOKENS, 2048)
    q, k, v = like_a_picture(tokens)
    rows, keys = torch.randperm(tokens)[: tokens // 10 * 2].view(2, -1)
    lone = torch.nn.functional.normalize(torch.randn(1, len(rows), 1, 64), dim=3).to(k) * k.float().norm(dim=3).mean()
    q[:, rows], k[:, keys] = lone.to(q), lone.to(k)
    assert error(direct(form, q, k, v)[0], q, k, v) < FAST


@pytest.mark.parametrize("in_model", [False, True])
def test_an_error_that_mending_cannot_cure_is_redone_exactly(in_model, monkeypatch):
    inputs, attend_listed, run = like_a_picture(1024), launch._attend, Run(in_model=in_model)

    def spoilt(call, packed, lists, out, *args, **options):
        attend_listed(call, packed, lists, out, *args, **options)
        out[:, ::2] *= call.keys != 1024

    monkeypatch.setattr(launch, "_attend", spoilt)
    monkeypatch.setattr(Sample, "error_of", lambda *_: torch.zeros((), device=DEVICE))  # As between its turns.
    with run.model_call():
        out = attend(*inputs, backend="triton_sparse", precision="fast")
    run.finish()
    assert error(out, *inputs) < BALANCED and [fault for _, fault, _ in run.report.redone] == ["was more than 20% off"]


def test_a_head_whose_pattern_changes_in_mid_run(form):
    calls = like_a_picture(TOKENS), with_a_decoy(TOKENS)
    assert all(error(out, *call) < FAST for out, call in zip(run_of(*calls)[0], calls, strict=True))


def test_a_head_that_fails_its_audit_is_mended_and_reported(form, monkeypatch):
    monkeypatch.setattr(launch, "RISK_PER_ERROR", 1e6)
    inputs = qkv(TOKENS, TOKENS, heads=1)
    (out,), report = run_of(inputs)
    found = report.as_data()["sparse"]
    assert error(out, *inputs) < BALANCED and found["worst_error"] < FAST < found["worst_redone_error"]
    assert found["redone_heads"] == 1 and "Heads redone in full: 1" in report.as_text()


def test_only_the_head_that_fails_is_redone_and_gets_more(form, monkeypatch):
    monkeypatch.setattr(launch, "RISK_PER_ERROR", launch.RISK_PER_ERROR * 2**6)
    inputs = [torch.cat(pair, 2) for pair in zip(like_a_picture(TOKENS), qkv(TOKENS, TOKENS, heads=1), strict=True)]
    (words,) = Budgets.fresh(inputs[0]).words
    words[0, LEVEL] = -6  # Which undoes that.
    out, _ = direct(form, *inputs, words=words[None])
    assert words[:, MENDED].tolist() == [0, 1] and words[0, SHARE] < 1 < words[1, SHARE]
    assert words[1, LEVEL] < -0.5 and words[0, LEVEL] > -6 and error(out, *inputs) < FAST


def test_the_tokens_at_both_ends_stay_exact_as_queries_and_as_keys(form):
    q, k, v = like_a_picture(TOKENS)
    q, ends = q / 8, [*range(70), *range(TOKENS - 70, TOKENS)]
    v = torch.randn_like(v)  # No summary is near these.
    out, _ = direct(form, q, k, v, exact_ends=70, forced_share=0.1)
    dense, _ = dense_launch.quantised_attention(Call(q, k, v, None, None), *launch.FORMS[form])
    rounding = row_errors(dense, q, k, v, ends).mean()
    assert row_errors(out, q, k, v, ends).mean() < 1.2 * rounding < row_errors(out, q, k, v, slice(70, -70)).mean()
    v[:, 70:-70] = 0
    out, _ = direct(form, q, k, v, exact_ends=70, forced_share=0.1)
    assert torch.cosine_similarity(out.double(), reference_attention(q, k, v)[0], dim=3).min() > 0.99


def test_ragged_strided_and_offset_views_with_grouped_heads_and_a_key_mask(form, monkeypatch):
    batch, heads = (2, 4) if ON_GPU else (1, 2)
    q, k, v = like_a_picture(TOKENS + 1, heads, 40, torch.float16, batch, heads // 2)
    mask = torch.ones(batch, 1, 1, TOKENS + 1, dtype=torch.bool, device=DEVICE)
    mask[0, ..., 5:25], k[0, 5:25], v[0, 5:25], v[..., 3] = False, 3e4, 3e4, 0  # Padding can hold anything.
    q, k = (x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x) for x in (q, k))
    v = v.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    monkeypatch.setattr(dense_launch, "PACKED_BYTES_PER_GROUP", 1)
    out, words = direct(form, q, k, v, mask, exact_ends=25)
    assert error(out, q, k, v, mask=mask) < AIM and not words[..., MENDED].any() and out[..., 3].abs().max() < 1e-5
    assert 0 < words[..., SHARE].min() <= words[..., SHARE].max() < 1


@pytest.mark.parametrize("spoilt", "qkv" if ON_GPU else "k")
def test_nan_in_one_token_sets_the_alarm(form, spoilt):
    inputs = dict(zip("qkv", like_a_picture(SHORT), strict=True))
    inputs[spoilt][0, 301, 0, 7] = torch.nan
    alarm = torch.zeros(1, dtype=torch.int32, device=DEVICE)
    out, _ = direct(form, *inputs.values(), alarm=alarm)
    assert alarm and out.isnan().any()


@pytest.mark.parametrize(
    ("lengths", "options", "reason"),
    [
        ((1023, 1023), {}, "needs at least 1,024 tokens"),
        ((1024, 1025), {}, "takes only self-attention"),
        ((1024, 1024), {"causal": True}, "has no causal mode"),
    ],
)
def test_other_calls_go_to_the_next_backend(lengths, options, reason):
    with recording() as report:
        attend(*qkv(*lengths, heads=1), backend="triton_sparse", precision="fast", **options)
    assert [why for name, why in report.passed_over if name == "triton_sparse"] == [f"it {reason}"]
    assert report.as_data()["sparse"] is None


def test_auto_goes_on_where_it_pays_and_rests_where_it_does_not(monkeypatch):
    def as_if_it_were_long(call, *_):
        costs = thinning.Costs(own_ms=100, dense_ms=100, keys=20 * thinning.OVERHEAD_KEYS)
        return thinning.Thinning(Candidate(SPARSE, *SPARSE.variants(call)), call, costs)

    monkeypatch.setattr(thinning, "worth_trying", as_if_it_were_long)
    picture, diffuse = like_a_picture(TOKENS), qkv(TOKENS, TOKENS, heads=1)
    assert "triton_sparse" not in run_of(picture, backend="auto", precision="balanced")[1].calls_by_backend()
    calls = run_of(picture, *[diffuse] * 4, picture, backend="auto")[1].calls_by_backend()
    assert calls.pop("triton_sparse") == 3 == sum(calls.values())  # The one that lost 5% earned three calls of rest.


@pytest.mark.gpu
class TestOnGpu:
    def test_auto_by_the_plans_own_times(self):
        one_head = like_a_picture(32_760, 1, 128), qkv(32_760, 32_760, 1, 128), like_a_picture(2048, 1, 128)
        picture, diffuse, short = ([x.repeat(1, 1, 12, 1) for x in inputs] for inputs in one_head)
        reports = [run_of(*[inputs] * 4, backend="auto")[1] for inputs in (picture, diffuse, short)]
        assert [report.calls_by_backend().get("triton_sparse") for report in reports] == [4, 1, None]

    @pytest.mark.parametrize("tokens", [1024, 1025, 1151, 4097])
    def test_each_block_of_rows_at_ragged_lengths(self, form, tokens):
        q, k, v = like_a_picture(tokens, 3, 128, batch=2)
        exact, _ = reference_attention(q, k, v)
        for got, wanted in zip(direct(form, q, k, v)[0].split(64, 1), exact.split(64, 1), strict=True):
            assert (got - wanted).norm() <= FAST * wanted.norm()

    @pytest.mark.parametrize("size", [0.0, 1e5, 1e25])
    def test_outlier_channels_and_values_of_any_size(self, form, size):
        q, k, v = like_a_picture(SHORT)
        k[..., :2] += 30
        q[..., 2] *= 8
        assert error(direct(form, q, k, v * size)[0], q, k, v * size) < FAST

    def test_a_batch_entry_that_sees_no_key_gives_zeros(self, form):
        q, k, v = like_a_picture(SHORT, batch=2)
        mask = torch.randn(2, 1, 1, SHORT).to(q)
        mask[1] = -torch.inf
        out, _ = direct(form, q, k, v, mask)
        assert not out[1].any() and error(out[:1], q[:1], k[:1], v[:1], mask=mask[:1]) < BALANCED

    def test_offsets_past_32_bits(self, form):
        wide = torch.empty(1, 2100, 2**14, 64, dtype=torch.bfloat16, device=DEVICE)
        inputs = [wide[:, :, head, None].copy_(x) for head, x in enumerate(like_a_picture(2100))]
        assert torch.equal(direct(form, *inputs)[0], direct(form, *(x.contiguous() for x in inputs))[0])

    def test_a_side_stream_and_a_cuda_graph(self, form):
        inputs, later = like_a_picture(SHORT), with_a_decoy(SHORT)
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            aside = attend(*inputs, backend="triton_sparse", precision="fast")
        stream.synchronize()
        assert torch.equal(aside, run_of(inputs)[0][0])
        with torch.cuda.graph(graph, stream=stream):
            out = attend(*inputs, backend="triton_sparse", precision="fast")
        for x, new in zip(inputs, later, strict=True):
            x.copy_(new)
        graph.replay()
        assert error(out, *later) < FAST
