"""Stream a language model's greedy continuation of a prompt, with Tilery's kernels and no PyTorch.

Needs: pip install ".[llm]"
Try: python examples/llm/generate.py "Why is the sky blue?" --chat --tokens 60 --weights int4
"""

import argparse
import ctypes
import os
import sys
import time

try:
    from checkpoint import Checkpoint, ModelError
    from models import WEIGHTS, load
    from tokenizers.decoders import DecodeStream

    from tilery import TileryError
except ModuleNotFoundError as error:
    sys.exit(f'this example needs {error.name}: pip install ".[llm]"')

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SECOND_CHOICE = "openai-community/gpt2"


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=64, metavar="N", help="the most tokens to add (64)")
    parser.add_argument(
        "--model", metavar="NAME", help=f"a Llama or GPT-2, by name or folder ({DEFAULT_MODEL})"
    )
    parser.add_argument("--weights", choices=WEIGHTS, default="float32")
    parser.add_argument("--int8-activations", action="store_true", help="quantise the activations too")
    parser.add_argument("--chat", action="store_true", help="apply the model's chat template to the prompt")
    options = parser.parse_args(argv)
    try:
        options.prompt.encode()
    except UnicodeError:
        parser.error("the prompt holds bytes that are not text in this locale")
    if options.tokens < 0:
        parser.error("--tokens must not be negative")
    if options.int8_activations and options.weights == "float32":
        parser.error("--int8-activations needs --weights int8 or int4")
    return options


def open_model(name):
    try:
        return Checkpoint(name or DEFAULT_MODEL)
    except ModelError as error:
        if name:
            raise
        print(f"{error}\nUsing {SECOND_CHOICE} instead.", file=sys.stderr)
        return Checkpoint(SECOND_CHOICE)


def return_freed_memory():
    """Loading and the prompt leave holes in the heap, which glibc keeps unless it is asked."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def stream(options):
    checkpoint = open_model(options.model)
    tokenizer = checkpoint.tokenizer()
    text = checkpoint.as_chat(options.prompt) if options.chat else options.prompt
    prompt = tokenizer.encode(text, add_special_tokens=not options.chat).ids
    if not prompt:
        raise ModelError("the prompt is empty")
    model = load(checkpoint, options.weights, options.int8_activations)
    # A token may end inside a character, and its spaces may depend on the token before it.
    decoder, times = DecodeStream(skip_special_tokens=True), []
    for token in prompt:
        decoder.step(tokenizer, token)
    for token in model.generate(prompt, options.tokens, checkpoint.end_tokens()):
        if not times:
            return_freed_memory()
        times.append(time.perf_counter())
        print(decoder.step(tokenizer, token) or "", end="", flush=True)
    print()
    if len(times) > 1:
        print(
            f"{len(times)} tokens, {(len(times) - 1) / (times[-1] - times[0]):.1f} a second", file=sys.stderr
        )


def main(argv=None):
    try:
        stream(parse(argv))
    except (ModelError, TileryError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # The reader has gone, and Python would fail again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # A model may write what the terminal cannot show.
    main()
