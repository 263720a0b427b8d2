"""examples/llm on a tiny random Llama, against the same model in NumPy."""

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from support.toolchains import require_module

WORDS = [f"w{number}" for number in range(32)]
WIDTH, HEADS, KV_HEADS, DIM, LAYERS = 32, 2, 1, 16, 2
PARTS = {"q": 32, "k": 16, "v": 16, "o": 32}


@pytest.fixture
def generate(monkeypatch):
    for name in ("huggingface_hub", "jinja2", "safetensors", "tokenizers"):
        require_module(name)
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "llm")
    return importlib.import_module("generate")


@pytest.fixture
def weights(generate, tmp_path, rng):
    """Writes the model to `tmp_path`."""
    import tokenizers
    from safetensors.numpy import save_file

    shapes = {"embed_tokens": (len(WORDS), WIDTH), "norm": (WIDTH,)}
    layer = {f"self_attn.{name}_proj": (rows, WIDTH) for name, rows in PARTS.items()}
    layer |= {f"mlp.{name}_proj": (WIDTH, WIDTH) for name in ("gate", "up", "down")}
    layer |= {f"{name}_layernorm": (WIDTH,) for name in ("input", "post_attention")}
    shapes |= {f"layers.{number}.{name}": shape for number in range(LAYERS) for name, shape in layer.items()}
    tensors = {name: rng.normal(0, 0.6, shape).astype(ml_dtypes.bfloat16) for name, shape in shapes.items()}
    save_file(
        {f"model.{name}.weight": each for name, each in tensors.items()}, tmp_path / "model.safetensors"
    )
    config = {"model_type": "llama", "hidden_size": WIDTH, "num_hidden_layers": LAYERS, "rope_theta": 50}
    config |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "max_position_embeddings": 20}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "chat_template.jinja").write_text("w9 {{ messages[0].content }} w8")
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "w0")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(3)  # Neither may reach the prompt.
    tokenizer.enable_padding(length=9)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return {name: each.astype(np.float64) for name, each in tensors.items()}


def next_token(weights, tokens):
    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weights[name]

    def turned(x):
        angles = np.outer(range(len(tokens)), 50.0 ** (-np.arange(0, DIM, 2) / DIM))
        pairs = (x[..., : DIM // 2] + 1j * x[..., DIM // 2 :]) * np.exp(1j * angles)
        return np.concatenate([pairs.real, pairs.imag], -1)

    x = weights["embed_tokens"][tokens]
    for at in (f"layers.{number}" for number in range(LAYERS)):
        normed = norm(x, f"{at}.input_layernorm")
        q, k, v = (
            (normed @ weights[f"{at}.self_attn.{name}_proj"].T).reshape(len(x), -1, DIM).swapaxes(0, 1)
            for name in "qkv"
        )
        powers = np.tril(np.exp(turned(q) @ turned(k).swapaxes(1, 2) / DIM**0.5))
        mixed = (powers / powers.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(len(x), -1)
        x = x + mixed @ weights[f"{at}.self_attn.o_proj"].T
        normed = norm(x, f"{at}.post_attention_layernorm")
        gate, up = (normed @ weights[f"{at}.mlp.{name}_proj"].T for name in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weights[f"{at}.mlp.down_proj"].T
    return int((norm(x[-1], "norm") @ weights["embed_tokens"].T).argmax())


def test_the_greedy_continuation_of_a_chat_is_numpys(generate, weights, tmp_path, capsys):
    tokens = [9, 1, 2, 3, 4, 8]
    for _ in range(10):
        tokens.append(next_token(weights, tokens))
    assert len(set(tokens[6:])) > 3
    generate.main(["w1 w2 w3 w4", "--chat", "--tokens", "10", "--model", str(tmp_path)])
    assert capsys.readouterr().out.split() == [WORDS[token] for token in tokens[6:]]


def test_mistakes_end_with_a_message(generate, weights, tmp_path):
    with pytest.raises(SystemExit, match="the model has 20 positions"):
        generate.main(["w1", "--tokens", "30", "--model", str(tmp_path)])
    with pytest.raises(SystemExit, match=r"^2$"):
        generate.main(["w\udce9", "--model", str(tmp_path)])


def without(name):
    return lambda settings: {key: value for key, value in settings.items() if key != name}


@pytest.mark.parametrize(
    "file, damage, message",
    [
        ("model.safetensors", b"cut short", "cannot read"),
        ("tokenizer.json", b"{", "cannot read"),
        ("chat_template.jinja", b"\xff", "cannot read"),
        ("generation_config.json", b"[1]", "no JSON object"),
        ("config.json", without("hidden_size"), "lacks hidden_size"),
        ("config.json", lambda config: config | {"tie_word_embeddings": False}, "lack lm_head.weight"),
        ("config.json", lambda config: config | {"num_key_value_heads": 2}, "rows of q, k and v must be 96"),
        ("model.norm.weight", lambda weight: weight * np.nan, "hold NaN"),
        ("model.norm.weight", lambda weight: weight[:5], "must have the shape"),
        ("model.embed_tokens.weight", lambda weight: weight[:9], "has only 9"),
    ],
)
def test_a_damaged_folder_ends_with_a_message(generate, weights, tmp_path, file, damage, message):
    from safetensors.numpy import save_file

    if isinstance(damage, bytes):
        (tmp_path / file).write_bytes(damage)
    elif file == "config.json":
        (tmp_path / file).write_text(json.dumps(damage(json.loads((tmp_path / file).read_text()))))
    else:
        tensors = {f"model.{name}.weight": each.astype(np.float32) for name, each in weights.items()}
        save_file(tensors | {file: damage(tensors[file])}, tmp_path / "model.safetensors")
    with pytest.raises(SystemExit, match=message):
        generate.main(["w1", "--chat", "--tokens", "1", "--model", str(tmp_path)])


def test_a_closed_pipe_ends_it_quietly(generate, weights, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, generate.__file__, "w1", "--tokens", "2", "--model", tmp_path]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True, timeout=300)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, "")
