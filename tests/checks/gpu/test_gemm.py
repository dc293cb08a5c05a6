import pytest
import torch

from fleetcheck.checks.gpu import gemm
from fleetcheck.checks.gpu._workloads import matmul
from fleetcheck.checks.gpu.gemm import Gemm
from tests.support.observing import observe


def run(**options):
    return observe(Gemm(**{"device": "cpu", "size": 128, "duration": 0.01, **options}))


def test_each_type_is_measured_on_each_gpu(cuda):
    cuda.nvidia(2)
    seen = run(device="auto")
    speeds = [m for m in seen.measurements if m.name == "throughput"]
    assert seen.status == "pass"
    assert {(m.labels["gpu"], m.labels["dtype"]) for m in speeds} == {
        (gpu, dtype) for gpu in "01" for dtype in ("fp32", "fp16", "bf16")
    }
    assert all(m.better == "higher" and "RTX PRO" in m.hardware for m in speeds)


def test_throughput_counts_a_multiply_and_an_add(monkeypatch):
    monkeypatch.setattr(gemm, "median_seconds", lambda work, *_, **__: work() or 0.5)
    assert run(dtypes=("fp32",)).value("throughput") == 2 * 128**3 / 0.5


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda result, *_: result.zero_(), "all 16,384 values are zero"),
        (lambda result, *_: result[100, 3].add_(4), "1 of"),
        (lambda result, *_: result[5, 5].fill_(float("nan")), "1 of"),
    ],
)
def test_a_wrong_product_fails_and_has_no_speed(sabotage, dtype, spoil, said):
    sabotage(torch, "mm", spoil)
    seen = run(dtypes=(dtype,))
    assert said in seen.finding("gemm.wrong_result").message
    assert not seen.measurements


def test_a_fault_of_the_tensor_cores_alone(sabotage):
    sabotage(torch, "mm", lambda out, *_: out.dtype == torch.bfloat16 and out[9, 9].add_(4))
    seen = run()
    assert "bf16 product of size 128, 1 of 16,384" in seen.finding("gemm.wrong_result").message


def test_a_kernel_that_does_nothing(monkeypatch):
    real = torch.mm
    monkeypatch.setattr(torch, "mm", lambda a, b, out=None: out if out is not None else real(a, b))
    assert run(dtypes=("fp32",)).codes == ["gemm.wrong_result"]


def test_an_old_card_without_bf16_is_healthy(cuda):
    cuda.nvidia(1)
    cuda.listed[0].major = 7
    seen = run(device="auto")
    assert (seen.status, seen.not_checked[0].reason[:4]) == ("pass", "bf16")
    assert run(device="auto", dtypes=("bf16",)).status == "error"


def test_tf32_and_fp8_leave_torch_as_it_was(cuda):
    cuda.nvidia(1)
    seen = run(device="auto", dtypes=("tf32", "fp8"))
    assert set(seen.codes) <= {"gemm.unsupported"}
    assert seen.value("throughput", dtype="tf32") > 0
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize(("free", "seconds", "side"), [(30, 0, 512), (6, 0, 256), (9000, 1, 256)])
def test_the_size_follows_free_memory_and_speed(cuda, monkeypatch, free, seconds, side):
    cuda.nvidia(1)
    cuda.free = free << 20
    monkeypatch.setattr(matmul, "seconds_of", lambda *_: seconds)
    assert run(device="auto", size=None, dtypes=("fp32",)).value("size") == side


def test_too_little_memory_is_no_fault_of_the_gpu(sabotage):
    def exhaust(*_):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")

    sabotage(torch, "mm", exhaust)
    seen = run()
    assert (seen.status, seen.codes) == ("error", ["device.out_of_memory"])


@pytest.mark.parametrize("options", [{"size": 100}, {"size": -16}, {"duration": 0}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Gemm(**options)
