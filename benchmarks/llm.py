"""examples/llm against `transformers` in float32. Each speed is the peer's time over ours.

Run: python benchmarks/llm.py [tokens] [perplexity] [speed] [memory] [--model NAME]

On a busy machine, give every library one thread and pass --cpu-time, which leaves out the waits for a core.
"""

import argparse
import functools
import multiprocessing
import os
import sys
import time
from pathlib import Path

import numpy as np
import timing

sys.path.insert(0, str(Path(__file__).parent.parent / "examples" / "llm"))
from checkpoint import Checkpoint
from generate import DEFAULT_MODEL
from models import Cache, load

VARIANTS = {
    "float32": ("float32", False),
    "int8": ("int8", False),
    "int4": ("int4", False),
    "int4, int8 activations": ("int4", True),
}
PROMPTS = ["The history of the printing press begins", "def is_prime(n):"]
NEW_TOKENS, PREFILL, CONTEXT = 32, 512, 64


@functools.cache
def ours(checkpoint, variant):
    return load(checkpoint, *VARIANTS[variant])


@functools.cache
def peer(checkpoint):
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_grad_enabled(False)
    model = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=torch.float32).eval()
    return lambda tokens, cache=None: model(torch.tensor([tokens]), past_key_values=cache, logits_to_keep=1)


def sample(checkpoint, count):
    """English that comes with Python: the start of its manual's section on classes."""
    from pydoc_data.topics import topics

    return checkpoint.tokenizer().encode(" ".join(topics["class"].split())).ids[:count]


def tokens(checkpoint):
    for text in PROMPTS:
        prompt = checkpoint.tokenizer().encode(text).ids
        expected, output = [], peer(checkpoint)(prompt)
        for _ in range(NEW_TOKENS):
            expected.append(int(output.logits[0, -1].argmax()))
            output = peer(checkpoint)(expected[-1:], output.past_key_values)
        assert list(ours(checkpoint, "float32").generate(prompt, NEW_TOKENS)) == expected, text
        print(f"{NEW_TOKENS} greedy tokens after {text!r} equal those of transformers", flush=True)


def perplexity(checkpoint):
    text, values = sample(checkpoint, PREFILL), {}
    for variant in VARIANTS:
        model = ours(checkpoint, variant)
        logits = model.logits(text[:-1], Cache(model, len(text)), only_last=False)
        logits -= logits.max(1, keepdims=True)
        losses = np.log(np.exp(logits).sum(1)) - logits[range(len(logits)), text[1:]]
        values[variant] = value = np.exp(losses.mean())
        change = value / values["float32"] - 1
        print(
            f"perplexity of {len(text)} tokens, {variant:24}{value:8.3f}{change:+8.1%}",
            flush=True,
        )


def speed(checkpoint):
    text = sample(checkpoint, PREFILL)

    def our_step(model):
        cache = Cache(model, CONTEXT + 1)
        model.logits(text[:CONTEXT], cache)

        def step():
            cache.length = CONTEXT
            return model.logits([text[CONTEXT]], cache)

        return step

    def peer_step():
        output = peer(checkpoint)([text[CONTEXT]], past)
        past.crop(-1)
        return output.logits[0, -1]

    past = peer(checkpoint)(text[:CONTEXT]).past_key_values
    steps = {variant: our_step(ours(checkpoint, variant)) for variant in VARIANTS}
    np.testing.assert_allclose(steps["float32"](), peer_step(), atol=2e-3)
    times = timing.race(steps | {"peer": peer_step})
    for variant in VARIANTS:
        timing.report(f"decoding, {variant}", times[variant], times["peer"], "transformers")

    model = ours(checkpoint, "float32")
    prefills = {
        "ours": lambda: model.logits(text, Cache(model, len(text))),
        "peer": lambda: peer(checkpoint)(text).logits[0, -1],
    }
    np.testing.assert_allclose(prefills["ours"](), prefills["peer"](), atol=2e-3)
    times = timing.race(prefills)
    timing.report(f"prefill of {len(text)} tokens", times["ours"], times["peer"], "transformers")


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def report_memory(checkpoint, variant):
    before = resident_bytes()
    model = ours(checkpoint, variant)
    used = max(resident_bytes() for _ in model.generate([1, 2, 3], NEW_TOKENS)) - before
    needed = model.nbytes + Cache(model, NEW_TOKENS + 2).memory.nbytes
    print(f"memory, {variant:10}{used / 1e6:6.0f} MB, {used / needed:.2f} of its weights and cache")


def memory(checkpoint):
    """Each in a new process, on Linux."""
    for variant in ("float32", "int4"):
        process = multiprocessing.get_context("spawn").Process(
            target=report_memory, args=(checkpoint, variant)
        )
        process.start()
        process.join()
        assert process.exitcode == 0


if __name__ == "__main__":
    sections = {each.__name__: each for each in (tokens, perplexity, speed, memory)}
    parser = argparse.ArgumentParser()
    parser.add_argument("sections", nargs="*", help=", ".join(sections))
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--cpu-time", action="store_true")
    options = parser.parse_args()
    if options.cpu_time:
        timing.clock = time.thread_time
    files = Checkpoint(options.model)
    for name in options.sections or sections:
        sections[name](files)
