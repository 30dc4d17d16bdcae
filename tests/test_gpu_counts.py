"""What the passes would move and launch on an H100, from the compiler. No card is needed."""

import re

import jax
import pytest

from bench import gpu, gpu_programs
from bench.gpu_counts import Counts, Program, h100, traffic

needs_plugin = pytest.mark.skipif(not gpu.has_plugin(), reason="JAX's CUDA plugin is not installed")
LONG, WIDE, ODD = gpu_programs.SHAPES

# A loop of 10 trips reads a tenth of x and writes as much. Then a product reads x twice over.
LOOP = """
%part (a: f32[100,8], i: s32[]) -> f64[10,8] {
  %a = f32[100,8]{1,0} parameter(0)
  %i = s32[] parameter(1)
  %wide = f64[100,8]{1,0} convert(%a)
  ROOT %some = f64[10,8]{1,0} dynamic-slice(%wide, %i, %i), dynamic_slice_sizes={10,8}
}
%body (state: (f32[100,8], s32[])) -> f64[10,8] {
  %state = (f32[100,8]{1,0}, s32[]) parameter(0)
  %rows = f32[100,8]{1,0} get-tuple-element(%state), index=0
  %at = s32[] get-tuple-element(%state), index=1
  ROOT %kernel = f64[10,8]{1,0} fusion(%rows, %at), kind=kLoop, calls=%part
}
ENTRY %main (x: f32[100,8]) -> f32[8,8] {
  %x = f32[100,8]{1,0} parameter(0)
  %loop = f64[10,8]{1,0} while(%x), body=%body, backend_config={"known_trip_count":{"n":"10"}}
  ROOT %square = (f32[8,8]{1,0}, s8[4096]{0}) custom-call(%x, %x), custom_call_target="gemm"
}
"""


def test_traffic_counts_slices_trips_and_each_operand_once():
    kernels = list(Program(LOOP).kernels())
    assert [kernel.launches for kernel in kernels] == [10, 1]
    assert traffic(kernels) == 10 * (80 * 4 + 4 + 80 * 8) + 800 * 4 + 64 * 4


@needs_plugin
def test_a_compiled_copy_moves_twice_its_size():
    card = jax.sharding.make_single_device_sharding(h100())
    x = jax.ShapeDtypeStruct((10**6, 8), "float32", sharding=card)
    assert Counts.of(jax.jit(jax.numpy.negative).lower(x).compile()) == (2 * 32 * 10**6, 1, 0)


@needs_plugin
@pytest.mark.parametrize(
    ("name", "shape", "dtype", "most"),
    [
        ("least squares", LONG, "float32", 2.2),
        ("least squares", WIDE, "float32", 2.2),
        ("least squares", ODD, "float64", 2.2),
        ("with weights", LONG, "float32", 5.8),
        ("whitened by a sample", WIDE, "float64", 5.4),
        ("refinement", ODD, "float32", 5),
        ("loss and gradient", WIDE, "float32", 2.2),
        ("loss and gradient", LONG, "float32", 2.3 if jax.__version_info__ >= (0, 12) else 2.5),
        ("a whole logistic fit", LONG, "float32", 15),
        ("jit(solve)", LONG, "float32", 5.5),
    ],
)
def test_counts(name, shape, dtype, most):
    counts = gpu_programs.measure(name, *shape, dtype)
    assert 2 < counts.traffic <= most
    assert counts.temporaries < 2**30
    assert counts.launches < 2000 or name in ("a whole logistic fit", "jit(solve)")


@needs_plugin
def test_a_lost_fusion_costs_traffic_and_not_memory():
    table = gpu_programs.Table.of(32, "float32", 2**20)
    ((dataset, args, _),) = gpu_programs.passes_of(table.X, table.y, weights=1 + abs(table.noise))
    counts = Counts.of(gpu_programs.compile_pass(10**8, dataset, args, {"at_once": True}))
    assert counts.temporaries < 2**30
    assert counts.launches > 100


@needs_plugin
def test_products_of_float32_rows_are_summed_in_float64(tmp_path, monkeypatch):
    dump = {"xla_dump_to": str(tmp_path), "xla_dump_emitter_re": "ptx"}
    monkeypatch.setattr(gpu_programs.program, "AT_ONCE", gpu_programs.program.AT_ONCE | dump)
    gpu_programs.measure("least squares", 2**20, 32, "float32")
    code = "".join(path.read_text() for path in tmp_path.glob("*.ptx"))
    assert re.search(r"mma\.\S*\.f64\.f64", code)
    assert not re.search(r"(fma\.rn|mma\.\S*)\.f32", code)
