"""Llama and GPT-2 on the CPU, with every product, attention, norm and activation from `tilery.ops`."""

import numpy as np
from checkpoint import ModelError

from tilery import ops

WEIGHTS = {"float32": None, "int8": 8, "int4": 4}
# Models' widths are multiples of these, so no group is padded.
GROUP_SIZES = {8: 64, 4: 32}
CPU = "cpu"


class Cache:
    """The keys and values of the tokens so far, for every layer."""

    def __init__(self, model, capacity):
        if capacity > model.positions:
            raise ModelError(f"the model has {model.positions} positions, but this needs {capacity}")
        self.memory = np.empty((len(model.layers), 2, 1, model.kv_heads, capacity, model.dim), np.float32)
        self.rotation = ops.rope_tables(capacity, model.dim, model.rope_base) if model.rope_base else None
        self.length = 0

    def attend(self, layer, q, k, v):
        """Add the new tokens' keys and values. Gives a row for each query, which are the last tokens'."""
        end = self.length + k.shape[2]
        keys, values = self.memory[layer, :, :, :, :end]
        keys[:, :, self.length :], values[:, :, self.length :] = k, v
        return (
            ops.attention(q, keys, values, causal=True, target=CPU)[0].swapaxes(0, 1).reshape(q.shape[2], -1)
        )


class Model:
    """A subclass gives `layers`, `embedding`, `head`, the sizes that a `Cache` reads, and `_states`."""

    rope_base = None

    def __init__(self, checkpoint, weights, int8_activations):
        self._checkpoint, self._bits = checkpoint, WEIGHTS[weights]
        self._options = {"int8_activations": True} if int8_activations else {}
        self._linear = ops.quantized_linear if self._bits else ops.linear
        self.nbytes = 0

    def _matrix(self, values, *, is_vocabulary=False):
        """A vocabulary is also read by rows. It keeps 8 bits at least, since its errors reach the scores."""
        if self._bits:
            bits = 8 if is_vocabulary else self._bits
            matrix = ops.quantize(values, bits, GROUP_SIZES[bits], target=CPU)
        else:
            matrix = values if is_vocabulary else ops.pack(values, target=CPU)
        self.nbytes += matrix.nbytes
        return matrix

    def _vocabulary(self, name):
        self.embedding = self._matrix(self._checkpoint.tensor(name), is_vocabulary=True)
        is_tied = self._checkpoint.config.get("tie_word_embeddings", "lm_head.weight" not in self._checkpoint)
        self.head = self.embedding
        if not is_tied:
            self.head = self._matrix(self._checkpoint.tensor("lm_head.weight"), is_vocabulary=True)

    def _project(self, x, weight, bias=None, activation=None):
        return self._linear(x, weight, bias, activation, target=CPU, **self._options)

    def _as_heads(self, rows):
        return rows.reshape(1, len(rows), -1, self.dim).swapaxes(1, 2)

    def _needed(self, number, only_last):
        """The tokens whose states matter after a layer's keys and values. No layer reads the last one's."""
        return np.s_[-1:] if only_last and number == len(self.layers) - 1 else np.s_[:]

    def logits(self, tokens, cache, *, only_last=True):
        """Run `tokens` after those in the cache. Gives the scores of the next token."""
        x = self.embedding.dequantize(tokens) if self._bits else self.embedding[tokens]
        states = self._states(x, cache, only_last)
        cache.length += len(tokens)
        return self._project(states[-1] if only_last else states, self.head)

    def generate(self, tokens, count, end_tokens=()):
        """Yield the likeliest next token, `count` times or until one of `end_tokens`."""
        if max(tokens) >= (size := self.embedding.shape[0]):
            raise ModelError(f"the tokenizer gave the token {max(tokens)}, but the model has only {size}")
        cache = Cache(self, len(tokens) + max(count - 1, 0))
        for _ in range(count):
            scores = self.logits(tokens, cache)
            tokens = [int(scores.argmax())]
            if np.isnan(scores[tokens[0]]):  # `argmax` picks a NaN, if there is one.
                raise ModelError("the scores hold NaN, so the weights may be damaged")
            yield tokens[0]
            if tokens[0] in end_tokens:
                return


class Llama(Model):
    def __init__(self, checkpoint, *options):
        super().__init__(checkpoint, *options)
        config = checkpoint.config
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        _require("the kind of RoPE", rope.get("rope_type", rope.get("type", "default")), "default")
        _require("hidden_act", config.get("hidden_act", "silu"), "silu")
        for name in ("attention_bias", "mlp_bias"):
            _require(name, config.get(name, False), False)
        self.heads = config["num_attention_heads"]
        self.kv_heads = config.get("num_key_value_heads") or self.heads
        self.dim = config.get("head_dim") or config["hidden_size"] // self.heads
        self.positions = config["max_position_embeddings"]
        self.rope_base = rope.get("rope_theta", config.get("rope_theta", 10000.0))
        self.eps = config.get("rms_norm_eps", 1e-6)
        self._vocabulary("model.embed_tokens.weight")
        self.layers = [self._layer(f"model.layers.{number}") for number in range(config["num_hidden_layers"])]
        for layer in self.layers:
            _require(
                "the rows of q, k and v", layer["qkv"].shape[0], (self.heads + 2 * self.kv_heads) * self.dim
            )
        self.norm = checkpoint.tensor("model.norm.weight")

    def _layer(self, prefix):
        def read(*names):
            return self._checkpoint.tensor(*(f"{prefix}.{name}.weight" for name in names))

        return {
            "attention_norm": read("input_layernorm"),
            "qkv": self._matrix(read("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")),
            "out": self._matrix(read("self_attn.o_proj")),
            "mlp_norm": read("post_attention_layernorm"),
            "gate_and_up": self._matrix(read("mlp.gate_proj", "mlp.up_proj")),
            "down": self._matrix(read("mlp.down_proj")),
        }

    def _states(self, x, cache, only_last):
        for number, layer in enumerate(self.layers):
            normed = ops.rms_norm(x, layer["attention_norm"], self.eps, target=CPU)
            qkv = self._as_heads(self._project(normed, layer["qkv"]))
            qk = ops.rope(qkv[:, : -self.kv_heads], *cache.rotation, cache.length, target=CPU)
            needed = self._needed(number, only_last)
            q, k, v = qk[:, : self.heads, needed], qk[:, self.heads :], qkv[:, -self.kv_heads :]
            x = x[needed]
            x += self._project(cache.attend(number, q, k, v), layer["out"])
            normed = ops.rms_norm(x, layer["mlp_norm"], self.eps, target=CPU)
            x += self._project(
                ops.gated(self._project(normed, layer["gate_and_up"]), target=CPU), layer["down"]
            )
        return ops.rms_norm(x, self.norm, self.eps, target=CPU)


class Gpt2(Model):
    def __init__(self, checkpoint, *options):
        super().__init__(checkpoint, *options)
        config = checkpoint.config
        usual = {
            "activation_function": "gelu_new",
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
        }
        for name, value in usual.items():
            _require(name, config.get(name, value), value)
        self.kv_heads, self.dim = config["n_head"], config["n_embd"] // config["n_head"]
        self.positions, self.eps = config["n_positions"], config["layer_norm_epsilon"]
        root = "transformer." if "transformer.wte.weight" in checkpoint else ""
        self._vocabulary(f"{root}wte.weight")
        self.places = checkpoint.tensor(f"{root}wpe.weight")
        parts = ["ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"]
        self.layers = [
            {part: self._with_bias(f"{root}h.{number}.{part}") for part in parts}
            for number in range(config["n_layer"])
        ]
        self.norm = self._with_bias(f"{root}ln_f")

    def _with_bias(self, name):
        weight, bias = (self._checkpoint.tensor(f"{name}.{part}") for part in ("weight", "bias"))
        return self._matrix(weight.T) if weight.ndim == 2 else weight, bias

    def _states(self, x, cache, only_last):
        x += self.places[cache.length : cache.length + len(x)]
        for number, layer in enumerate(self.layers):
            normed = ops.layer_norm(x, *layer["ln_1"], self.eps, target=CPU)
            q, k, v = np.split(self._as_heads(self._project(normed, *layer["attn.c_attn"])), 3, axis=1)
            needed = self._needed(number, only_last)
            x = x[needed]
            x += self._project(cache.attend(number, q[:, :, needed], k, v), *layer["attn.c_proj"])
            normed = ops.layer_norm(x, *layer["ln_2"], self.eps, target=CPU)
            x += self._project(self._project(normed, *layer["mlp.c_fc"], "gelu_tanh"), *layer["mlp.c_proj"])
        return ops.layer_norm(x, *self.norm, self.eps, target=CPU)


def load(checkpoint, weights="float32", int8_activations=False):
    families = {"llama": Llama, "gpt2": Gpt2}
    family = checkpoint.config.get("model_type")
    _require("model_type", family, *families)
    return families[family](checkpoint, weights, int8_activations)


def _require(name, value, *supported):
    if value not in supported:
        raise ModelError(
            f"{name} must be {' or '.join(map(repr, supported))}, but is {value!r} in this model"
        )
