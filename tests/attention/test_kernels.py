"""Our Triton kernels on the inputs that break SageAttention's. On the CPU they run in Triton's interpreter."""

from itertools import product

import pytest
import torch

from sagepatch.attention.backends import BACKENDS
from sagepatch.attention.call import Call
from sagepatch.attention.kernels import launch
from sagepatch.attention.kernels.reference import reference_attention
from sagepatch.attention.kernels.tiles import HOPPER, portable_tiles
from support.mma import FORMS, MMA
from support.tensors import DEVICE, OWN, bound, error, qkv, served_by, with_a_sink

own = pytest.mark.parametrize("backend", [*OWN, *MMA], indirect=True)
own_and_native = pytest.mark.parametrize("backend", ["native", *OWN, *MMA], indirect=True)
WIDE = (torch.bfloat16, torch.float32)
WIDE_DTYPES = [*product(OWN, WIDE), *(pytest.param(name, torch.bfloat16, marks=pytest.mark.gpu) for name in FORMS)]
OFFERED = sorted(
    {
        (fp8, tiles)
        for fp8 in (False, True)
        for gpu in ((8, 9), HOPPER)
        for tiles in portable_tiles(gpu, 128, fp8, (3, 6))
    },
    key=str,
)


@pytest.mark.parametrize(("fp8", "tiles"), OFFERED, ids=lambda value: getattr(value, "name", None))
@pytest.mark.parametrize("causal", [False, True])
def test_every_tile_configuration(fp8, tiles, causal):
    if tiles.tma and not (launch.HAS_TMA and (DEVICE.type == "cpu" or torch.cuda.get_device_capability()[0] >= 9)):
        pytest.skip("needs TMA")
    q, k, v = qkv(200, 333, dim=128)
    out, _ = launch.quantised_attention(Call(q, k, v, None, 128**-0.5, causal), fp8, tiles)
    assert error(out, q, k, v, causal=causal) < bound(OWN[fp8])


def test_an_fp16_accumulator_costs_nothing_on_values_that_are_all_near_the_largest():
    if DEVICE.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8")
    q, k, v = qkv(200, 256, dim=128)
    q, v = q * 100, v / 100 + 1
    wide, _, narrow = (
        error(launch.quantised_attention(Call(q, k, v, None, 128**-0.5), True, tiles)[0], q, k, v)
        for tiles in portable_tiles((8, 9), 128, True, (3, 6))
    )
    assert narrow < 1.05 * wide


@own
@pytest.mark.parametrize(("dtype", "size"), [(torch.float16, 2000), (torch.bfloat16, 1e30), (torch.bfloat16, 1e-20)])
def test_values_of_any_size_under_flat_attention(backend, dtype, size):
    q, k, v = qkv(keys=300, dtype=dtype)
    q, v = q / 100, (v / 10 + 1) * size
    assert error(served_by(backend, q, k, v), q, k, v) < bound(backend)


@pytest.mark.parametrize(("backend", "dtype"), WIDE_DTYPES, indirect=["backend"])
def test_queries_and_keys_beyond_fp16(backend, dtype):
    q, k, v = qkv(dtype=dtype)
    q, k = q * 1e6, k * 1e-6
    assert error(served_by(backend, q, k, v), q, k, v) < bound(backend)


@own
def test_zeros(backend):
    q, k, v = qkv()
    v[..., 3] = 0
    assert error(served_by(backend, q, k, v), q, k, v) < bound(backend)
    assert error(served_by(backend, q * 0, k * 0, v), q * 0, k * 0, v) < bound(backend)
    assert not served_by(backend, q, k, v * 0).any()


@own
def test_many_faint_keys_behind_one_strong_key(backend):
    q, k, v = with_a_sink()
    assert error(served_by(backend, q, k, v), q, k, v) < bound(backend)


@own
def test_a_component_that_all_keys_share(backend):
    q, k, v = qkv()
    k = k + 20 * torch.randn_like(k[:, :1])
    out, lse = served_by(backend, q, k, v, return_lse=True)
    assert error(out, q, k, v) < bound(backend)
    torch.testing.assert_close(lse.double(), reference_attention(q, k, v)[1], rtol=0, atol=0.05)


def test_outlier_channels_in_the_keys():
    q, k, v = qkv(keys=256, dim=128)
    k[..., :3] *= 50
    assert error(served_by("triton_int8", q, k, v, scale=0.01), q, k, v, scale=0.01) < bound("triton_int8")


@pytest.mark.parametrize("backend", ["native", *OWN])
@pytest.mark.parametrize("kind", ["bool", "-inf"])
def test_hidden_tiles_and_rows_that_see_nothing(backend, kind):
    q, k, v = qkv(keys=300)
    visible = torch.ones(70, 300, dtype=torch.bool, device=DEVICE)
    visible[:, :128] = visible[-4:] = False
    mask = visible if kind == "bool" else q.new_zeros(70, 300).masked_fill(~visible, -torch.inf)
    out = served_by(backend, q, k, v, mask=mask)
    assert not out[:, -4:].any() and error(out, q, k, v, mask=mask) < bound(backend)


@pytest.mark.parametrize(("backend", "dtype"), [*WIDE_DTYPES, *product(["native"], WIDE)], indirect=["backend"])
def test_padding_with_the_most_negative_finite_value(backend, dtype):
    q, k, v = qkv(keys=300)
    mask = torch.zeros(300, dtype=dtype, device=DEVICE)
    mask[:140] = torch.finfo(dtype).min
    assert error(served_by(backend, q, k, v, mask=mask), q, k[:, 140:], v[:, 140:]) < bound(backend)


@own_and_native
@pytest.mark.parametrize("scale", [0.0, -0.1])
def test_scales_that_are_not_positive(backend, scale):
    q, k, v = qkv()
    assert error(served_by(backend, q, k, v, scale=scale), q, k, v, scale=scale) < bound(backend)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("spoilt", [None, "q nan", "k nan", "v nan", "q inf", "k inf", "v inf"])
def test_input_that_is_not_finite_stays_so_and_sets_the_alarm(fp8, spoilt):
    tensors = dict(zip("qkv", qkv(), strict=True))
    if spoilt:
        tensors[spoilt[0]][0, 50, 1, 7] = float(spoilt[2:])
    alarm = torch.zeros(1, dtype=torch.int32, device=DEVICE)
    tiles = portable_tiles((8, 9), 64, fp8, (3, 3))[0]
    out, _ = launch.quantised_attention(Call(*tensors.values(), None, 0.1, alarm=alarm), fp8, tiles)
    assert bool(alarm) == (not out.isfinite().all()) == bool(spoilt)


@own
def test_head_groups_change_no_bit(backend, monkeypatch):
    q, k, v = qkv(heads=6, kv_heads=3, batch=2)
    only_key_masks = BACKENDS[backend].variants(Call(q, k, v, None, None)) == ("mma",)
    options = {"mask": torch.randn(2, 1 if only_key_masks else 6, 1, 150).to(q), "return_lse": True}
    whole = served_by(backend, q, k, v, **options)
    launches, one_launch = [], launch._launch
    monkeypatch.setattr(launch, "PACKED_BYTES_PER_GROUP", 2**16)
    monkeypatch.setattr(launch, "_launch", lambda *arguments: launches.append(one_launch(*arguments)))
    assert all(map(torch.equal, whole, served_by(backend, q, k, v, **options))) and len(launches) == 3


@own
@pytest.mark.parametrize("size", [100, 5e37])
def test_padding_may_hold_large_keys_and_values(backend, size):
    q, k, v = qkv(keys=300, dim=128)
    k[:, 200:] *= size
    v[:, 200:] *= size
    mask = torch.arange(300, device=DEVICE) < 200
    assert error(served_by(backend, q, k, v, mask=mask), q, k, v, mask=mask) < bound(backend)


def test_nan_in_a_wide_query_stays_so():
    q, k, v = qkv(dim=160)
    q[0, 5, 0, 3] = torch.nan
    assert served_by("triton_int8", q, k, v)[0, 5, 0].isnan().all()


def test_the_fp16_accumulator_holds_a_flat_tile_of_equal_values():
    q, k, v = qkv(keys=256, dim=128)
    q, v = q * 0, v * 0 + 3
    for fp8, tiles in OFFERED:
        if tiles.half_accumulator:
            assert error(launch.quantised_attention(Call(q, k, v, None, 0.1), fp8, tiles)[0], q, k, v) < bound(OWN[fp8])
