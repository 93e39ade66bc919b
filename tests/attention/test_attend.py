import threading

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from sagepatch.attention import BackendUnavailableError, BadInputError, attend, recording
from sagepatch.attention.kernels.reference import reference_attention
from sagepatch.attention.op import attention_op
from sagepatch.runtime.current import current
from support.planted import Planted, noise
from support.tensors import DEVICE, INT8_PV, OWN, bound, error, qkv, served_by


@pytest.mark.parametrize("case", ["plain", "bool", "float", "causal", "scale"])
def test_the_reference_is_torchs_sdpa(case):
    q, k, v = (x.cpu() for x in qkv(heads=4, kv_heads=2, dtype=torch.float64))
    visible = torch.rand(70, 150) > 0.5
    visible[5] = False
    mask = {"bool": visible, "float": torch.randn(4, 1, 150).double()}.get(case)
    causal, scale = case == "causal", 0.3 if case == "scale" else None
    expected = sdpa(*(x.transpose(1, 2) for x in (q, k, v)), mask, is_causal=causal, scale=scale, enable_gqa=True)
    torch.testing.assert_close(reference_attention(q, k, v, mask, scale, causal)[0], expected.transpose(1, 2))


@pytest.mark.parametrize("backend", ["native", "triton_int8"])
@pytest.mark.parametrize("return_lse", [False, True])
def test_opcheck(backend, return_lse):
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv(dim=40, heads=2, kv_heads=1))
    arguments = (q, k, v, None, None, False, return_lse, backend, "balanced", "auto", "auto", -1)
    assert set(torch.library.opcheck(attention_op, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_compiles_as_a_full_graph_with_the_strides_of_its_fake(layout):
    q, k, v = qkv(dim=96)
    if layout == "HND":
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))

    def call(q, k, v):
        return attend(q, k, v, layout=layout, backend="triton_int8", return_lse=True)

    with recording() as report:
        compiled, eager = torch.compile(call, fullgraph=True)(q, k, v), call(q, k, v)
    assert report.calls_by_backend() == {"triton_int8": 2}
    for ours, theirs in zip(compiled, eager, strict=True):
        assert torch.equal(ours, theirs) and ours.stride() == theirs.stride()
    assert eager[0].shape == q.shape and eager[1].shape == (1, 2, 70) and eager[1].dtype == torch.float32


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_empty_sequences(queries, keys):
    out, lse = attend(*qkv(queries, keys), return_lse=True)
    assert out.shape == (1, queries, 2, 64) and not out.any() and lse.isneginf().all()


def test_values_may_have_their_own_head_size():
    q, k, _ = qkv()
    v = qkv(dim=24)[2]
    with recording() as report:
        assert error(attend(q, k, v, backend="triton_int8"), q, k, v) < 0.01
    assert list(report.passed_over) == [("triton_int8", "it needs V's head size to equal Q's")]


def test_a_refusal_gives_every_reason_and_drops_no_argument(plant, only_native):
    planted = plant(Planted(masks=False, lse=False, gqa=False, head_dims=(128,)))
    q, k, v = qkv(kv_heads=1)
    mask = torch.arange(150, device=DEVICE) < 75
    with recording() as report:
        out, _ = attend(q, k, v, mask=mask, backend="planted", return_lse=True)
    assert not planted.handed and error(out, q, k, v, mask=mask) < 0.01
    ((backend, reason),) = report.passed_over
    assert backend == "planted" and all(word in reason for word in ("head size 64", "mask", "LSE", "K heads"))


@pytest.mark.parametrize("backend", ["native", *OWN, pytest.param(INT8_PV, marks=pytest.mark.gpu)])
def test_two_threads_at_once(backend):
    inputs = [qkv(), qkv(keys=200)]
    errors = [[], []]
    barrier = threading.Barrier(2)

    def work(index):
        barrier.wait()
        for _ in range(4):
            errors[index].append(error(served_by(backend, *inputs[index]), *inputs[index]))

    threads = [threading.Thread(target=work, args=(index,)) for index in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(len(set(found)) == 1 and len(found) == 4 and found[0] < bound(backend) for found in errors)


BAD_INPUT = {
    "unknown layout": (lambda q, k, v: attend(q, k, v, layout="BHSD"), "Unknown layout 'BHSD'. Use one of: NHD, HND"),
    "unknown backend": (lambda q, k, v: attend(q, k, v, backend="xformers"), "Unknown backend 'xformers'. Use one"),
    "unknown precision": (lambda q, k, v: attend(q, k, v, precision="best"), "Unknown precision 'best'. Use one"),
    "too coarse": (lambda *x: attend(*x, backend="triton_fp8", precision="high"), "Set precision to `balanced`"),
    "rank": (lambda q, k, v: attend(q[0], k, v), "3, 4 and 4 axes. Reshape"),
    "dtypes": (lambda q, k, v: attend(q.float(), k, v), "differ in dtype .* Cast them"),
    "integers": (lambda q, k, v: attend(q.int(), k.int(), v.int()), "takes no torch.int32. Cast"),
    "devices": (lambda q, k, v: attend(q, k.to("meta"), v), "different devices .* Move them"),
    "key lengths": (lambda q, k, v: attend(q, k[:, 1:], v), "k and v the same tokens"),
    "head size": (lambda q, k, v: attend(q[..., :32], k, v), "q and k one dim"),
    "heads": (lambda q, k, v: attend(q[:, :, :1], k, v), "1 heads, which is no multiple of the 2"),
    "mask shape": (lambda *x: attend(*x, mask=x[0].new_ones(70, 70)), r"shape \(70, 70\) does not broadcast"),
    "mask dtype": (lambda *x: attend(*x, mask=x[0].new_ones(150).long()), "Make it bool"),
    "scale": (lambda *x: attend(*x, scale=float("nan")), "Pass a finite number"),
}


@pytest.mark.parametrize("case", BAD_INPUT)
def test_bad_input_names_the_cause_and_the_cure(case):
    call, message = BAD_INPUT[case]
    with pytest.raises(BadInputError, match=message):
        call(*qkv())


def test_a_backend_that_this_machine_cannot_run_is_an_error():
    with pytest.raises(BackendUnavailableError, match=r"`sage3` cannot run here: it needs an RTX 50 .* `auto`"):
        attend(*(x.cpu() for x in qkv()), backend="sage3", precision="fast")


@pytest.mark.parametrize("backend", ["auto", "native", "triton_int8"])
@pytest.mark.parametrize("wide", [torch.float32, torch.float64])
def test_a_wide_mask_is_not_rounded_to_the_dtype_of_q(backend, wide):
    q, k, v = qkv(keys=1100)
    alibi = (torch.arange(1100.0, dtype=wide, device=DEVICE) * 0.5)[None, None, None]
    assert error(attend(q, k, v, mask=alibi, backend=backend), q, k, v, mask=alibi) < bound("triton_int8")


def test_a_recording_checks_every_call_keeps_a_demotion_and_does_not_grow(plant, only_native):
    sound, faulty, tensors = plant(Planted()), plant(Planted("faulty", noise)), qkv()
    with recording() as report:
        for _ in range(25):
            for backend in (sound, faulty):
                attend(*tensors, backend=backend.name)
        assert len(current.attention.sites) == 2
    assert report.checked_calls == 26 and len(faulty.handed) == 1
