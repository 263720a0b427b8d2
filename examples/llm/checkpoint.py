"""A model's files, from the Hugging Face hub or from a folder."""

import json
from pathlib import Path

import ml_dtypes  # noqa: F401 (it teaches NumPy the name bfloat16)
import numpy as np
from huggingface_hub import hf_hub_download
from huggingface_hub.utils import EntryNotFoundError
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

_OPTIONAL_FILES = ["generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]


class ModelError(Exception):
    pass


class _Config(dict):
    def __missing__(self, name):
        raise ModelError(f"config.json lacks {name}")


class Checkpoint:
    def __init__(self, name):
        self.folder = Path(name) if Path(name).is_dir() else _download(name)
        self.config = _Config(self._json("config.json"))
        self._homes = {}
        for path in sorted(self.folder.glob("*.safetensors")):
            try:
                with safe_open(path, "numpy") as file:
                    self._homes |= dict.fromkeys(file.keys(), path)
            except (OSError, SafetensorError) as error:
                raise ModelError(f"cannot read {path}: {error}") from None
        if not (self.config and self._homes):
            raise ModelError(f"{self.folder} must hold config.json and weights as .safetensors")

    def _json(self, name):
        path = self.folder / name
        try:
            settings = json.loads(_text(path)) if path.exists() else {}
        except ValueError as error:
            raise ModelError(f"cannot read {path}: {error}") from None
        if not isinstance(settings, dict):
            raise ModelError(f"cannot read {path}: it holds no JSON object")
        return settings

    def __contains__(self, name):
        return name in self._homes

    def tensor(self, *names):
        """In float32. Several are stacked, so that one product computes them all."""
        return np.concatenate([self._stored(name) for name in names], dtype=np.float32)

    def _stored(self, name):
        if name not in self:
            raise ModelError(f"the weights in {self.folder} lack {name}")
        # The file is mapped while it is open, and what was read of it would count as our memory.
        with safe_open(self._homes[name], "numpy") as file:
            return file.get_tensor(name)

    def tokenizer(self):
        if not (path := self.folder / "tokenizer.json").exists():
            raise ModelError(f"{self.folder} has no tokenizer.json")
        try:
            tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises nothing narrower.
            raise ModelError(f"cannot read {path}: {error}") from None
        # A file may keep these from training, and they would change the prompt.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def end_tokens(self):
        ends = (self.config | self._json("generation_config.json")).get("eos_token_id")
        return set(ends) if isinstance(ends, list) else {ends}

    def as_chat(self, prompt):
        """The text that asks the model to answer `prompt`."""
        settings, path = self._json("tokenizer_config.json"), self.folder / "chat_template.jinja"
        template = _text(path) if path.exists() else settings.get("chat_template")
        if not isinstance(template, str):
            raise ModelError("this model has no chat template; leave out --chat")
        tokens = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in settings.items()
            if name in ("bos_token", "eos_token")
        }
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        try:
            return environment.from_string(template).render(
                messages=[{"role": "user", "content": prompt}], add_generation_prompt=True, **tokens
            )
        except TemplateError as error:
            raise ModelError(f"cannot apply the chat template: {error}") from None


def _text(path):
    try:
        return path.read_text("utf-8")
    except (OSError, UnicodeError) as error:
        raise ModelError(f"cannot read {path}: {error}") from None


def _download(name):
    """File by file, since some mirrors of the hub cannot list a model's files."""

    def fetch_if_there(file):
        try:
            return hf_hub_download(name, file)
        except EntryNotFoundError:
            return None

    try:
        folder = Path(hf_hub_download(name, "config.json")).parent
        for file in _OPTIONAL_FILES:
            fetch_if_there(file)
        if not fetch_if_there("model.safetensors"):
            index = json.loads(Path(hf_hub_download(name, "model.safetensors.index.json")).read_text("utf-8"))
            for shard in sorted(set(index["weight_map"].values())):
                hf_hub_download(name, shard)
    except (OSError, ValueError, EntryNotFoundError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"{name} is no folder, and cannot be downloaded: {reason}") from None
    return folder
