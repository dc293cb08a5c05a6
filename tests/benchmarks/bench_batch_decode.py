"""The eager time per token that `batch_decode` reports, against a bare greedy loop.

The first 8 layers of SmolLM2-135M in float32, on the first GPU or else the CPU, at batches 1 and 8.
The loop reads a 16-token prompt and takes ten steps. The two take turns, and the figure is the
median of five ratios.
"""

import statistics
import time

import torch
import transformers

from fleetcheck.checks.serving.batch_decode.check import BatchDecode
from tests.benchmarks.harness import run_benchmark, show
from tests.support.needs import hub_model
from tests.support.observing import Observed, observe

DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"


@torch.inference_mode()
def bare_loop(model, batch):
    cache = transformers.DynamicCache()
    keyword = "cache" if "cache" in model.forward.__annotations__ else "past_key_values"
    tokens, seconds = torch.randint(1000, 9000, (batch, 16), device=DEVICE), []
    for _ in range(11):
        started = time.perf_counter()
        logits = model(tokens, use_cache=True, **{keyword: cache}).logits
        if DEVICE != "cpu":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
        tokens = logits[:, -1:].argmax(-1)
    assert cache.get_seq_length() == 26
    return statistics.median(seconds[1:]) / batch


def main():
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    folder = hub_model()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, num_hidden_layers=8)
    model = model.float().to(DEVICE)
    check = BatchDecode(path=folder, device=DEVICE, dtype="float32", batch_sizes=(8,), layers=8)
    rounds = {1: [], 8: []}
    for _ in range(5):
        # The bare loop is eager, so leave out the figures of the captured graph.
        seen = Observed([m for m in observe(check).measurements if "mode" not in m.labels])
        for batch, results in rounds.items():
            ours = seen.value("time_per_token", batch=str(batch))
            bare = statistics.median(bare_loop(model, batch) for _ in range(3))
            results.append((ours / bare, ours, bare))
    for batch, results in rounds.items():
        ratio, ours, bare = statistics.median_low(results)
        detail = f"{ours * 1e3:.2f} against {bare * 1e3:.2f} ms a token on {DEVICE}"
        show(f"batch_decode at batch {batch}", ratio, at_least=0.9, at_most=1.1, detail=detail)


if __name__ == "__main__":
    run_benchmark(main)
