"""examples/llm against `transformers` in float32."""

import functools
import importlib
import sys
from pydoc_data.topics import topics

import numpy as np

from benchmarks import ROOT, processes
from benchmarks.bench import Missing, WrongResult

EXAMPLE = str(ROOT / "examples" / "llm")
VARIANTS = {
    "float32": ("float32", False),
    "int8": ("int8", False),
    "int4": ("int4", False),
    "int4, int8 activations": ("int4", True),
}
# Of a score, as a share of the largest. Rounded weights make another model, which `perplexity` judges.
TOLERANCES = {None: 1e-4, "int8": 0.05, "int4": 0.5, "int4, int8 activations": 0.5}
PROMPTS = ["The history of the printing press begins", "def is_prime(n):"]
PEER = "transformers in float32"
NEW_TOKENS, PREFILL, CONTEXT = 32, 512, 64


class Models:
    """One checkpoint in each of our variants and in `transformers`, each loaded on first use."""

    def __init__(self, name):
        if EXAMPLE not in sys.path:
            sys.path.insert(0, EXAMPLE)
        generate, self._example = map(importlib.import_module, ("generate", "models"))
        try:
            self.checkpoint = generate.Checkpoint(name or generate.DEFAULT_MODEL)
        except generate.ModelError as error:
            print(error, file=sys.stderr)
            raise Missing("the language model", "it cannot be downloaded or read") from None
        self.name = (name or generate.DEFAULT_MODEL).rstrip("/").rpartition("/")[2]
        self.tokenizer = self.checkpoint.tokenizer()
        self.ours = functools.cache(lambda variant: self._example.load(self.checkpoint, *VARIANTS[variant]))

    def cache(self, variant, capacity):
        return self._example.Cache(self.ours(variant), capacity)

    def logits(self, variant, tokens, **options):
        return self.ours(variant).logits(tokens, self.cache(variant, len(tokens)), **options)

    def sample(self, count):
        """English that comes with Python: the start of its manual's section on classes."""
        return self.tokenizer.encode(" ".join(topics["class"].split())).ids[:count]

    @functools.cached_property
    def peer(self):
        import torch
        from transformers import AutoModelForCausalLM, logging

        logging.disable_progress_bar()
        return AutoModelForCausalLM.from_pretrained(self.checkpoint.folder, dtype=torch.float32).eval()

    def run_peer(self, tokens, cache=None):
        import torch

        with torch.inference_mode():
            return self.peer(torch.tensor([tokens]), cache=cache, logits_to_keep=1)


_models = functools.cache(Models)


def _open(bench, *needs):
    for module in ("huggingface_hub", "jinja2", "safetensors", "tokenizers", *needs):
        bench.require(module)
    return _models(bench.options.model)


def tokens(bench):
    models = _open(bench, "torch", "transformers")
    for text in PROMPTS:
        prompt = models.tokenizer.encode(text).ids
        expected, output = [], models.run_peer(prompt)
        for _ in range(NEW_TOKENS):
            expected.append(int(output.logits[0, -1].argmax()))
            output = models.run_peer(expected[-1:], output.cache)
        if list(models.ours("float32").generate(prompt, NEW_TOKENS)) != expected:
            raise WrongResult(f"the greedy tokens after {text!r} are not those of transformers")
        bench.record(f"{models.name}, after `{text}`", NEW_TOKENS, "greedy tokens that equal the peer's",
                     variant="float32", peer=PEER)  # fmt: skip


def decoding(bench):
    models = _open(bench, "torch", "transformers")
    *context, token = models.sample(CONTEXT + 1)

    def our_step(variant):
        model, cache = models.ours(variant), models.cache(variant, CONTEXT + 1)
        model.logits(context, cache)

        def step():
            cache.length = CONTEXT
            return model.logits([token], cache)

        return step

    def peer_step():
        output = models.run_peer([token], past)
        past.crop(-1)
        return output.logits[0, -1]

    past = models.run_peer(context).cache
    bench.race(
        f"{models.name}, a token after {CONTEXT}",
        {variant: our_step(variant) for variant in VARIANTS},
        {PEER: peer_step},
        tolerance=TOLERANCES,
        bytes={variant: models.ours(variant).nbytes for variant in VARIANTS},
        effort=3,
    )


def prefill(bench):
    models = _open(bench, "torch", "transformers")
    text, config = models.sample(PREFILL), models.peer.config
    per_token = models.peer.num_parameters(exclude_embeddings=True)
    per_token += config.num_hidden_layers * config.hidden_size * len(text)  # causal attention
    per_token *= 1 - 1 / config.num_hidden_layers  # The last layer finishes one token alone.
    bench.race(
        f"{models.name}, prefill of {len(text)} tokens",
        {"float32": functools.partial(models.logits, "float32", text)},
        {PEER: lambda: models.run_peer(text).logits[0, -1]},
        flops=2 * per_token * len(text),
        effort=4,
    )


def perplexity(bench):
    models = _open(bench)
    text = models.sample(PREFILL)
    for variant in VARIANTS:
        logits = models.logits(variant, text[:-1], only_last=False)
        logits -= logits.max(1, keepdims=True)
        losses = np.log(np.exp(logits).sum(1)) - logits[range(len(logits)), text[1:]]
        if not np.isfinite(value := np.exp(losses.mean(dtype=np.float64))):
            raise WrongResult(f"the perplexity in {variant} is {value}")
        bench.record(f"{models.name}, {len(text)} tokens", value, "perplexity", variant=variant)


def memory(bench):
    """Of the example's own command in a new process, so its tokenizer and its kernels count too."""
    models = _open(bench, "psutil")
    prompt = models.tokenizer.encode(PROMPTS[0]).ids
    for variant in ("float32", "int8", "int4"):
        arguments = [PROMPTS[0], f"--tokens={NEW_TOKENS}", f"--weights={variant}"]
        arguments.append(f"--model={models.checkpoint.folder.absolute()}")
        used = processes.evaluate(
            "from benchmarks.sections.model_memory import growth", f"growth({EXAMPLE!r}, {arguments!r})"
        )
        needed = (
            models.ours(variant).nbytes + models.cache(variant, len(prompt) + NEW_TOKENS - 1).memory.nbytes
        )
        bench.record(f"{models.name}, memory while decoding", used / needed, "our size over the peer's",
                     variant=variant, peer="its weights and cache")  # fmt: skip
    _models.cache_clear()


SECTIONS = tokens, decoding, prefill, perplexity, memory
