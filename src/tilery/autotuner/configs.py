"""The configs of a search: reading them from what the user gave, and showing them."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter
from typing import Any

from tilery.errors import ArgumentError
from tilery.language.diagnostics import describe

Config = Mapping[str, Any]
Configs = Iterable[Config] | Callable[..., Iterable[Config]]

PASS_CONFIGS = "pass_configs"


def listed_configs(configs: Any) -> list[Config]:
    is_list = isinstance(configs, Iterable) and not isinstance(configs, Mapping | str)
    listed = list(configs) if is_list else []
    if not listed:
        came = "empty" if is_list else describe(configs)
        raise ArgumentError(
            f"configs must be a list of dicts of keywords, but is {came}",
            hint='pass one such as [{"block": 64}, {"block": 128}]',
        )
    for config in listed:
        if not (isinstance(config, Mapping) and all(isinstance(name, str) for name in config)):
            raise ArgumentError(f"configs must be a list of dicts of keywords, but holds {config!r}")
    return [dict(config) for config in listed]


def configs_for_call(
    configs: Configs, signature: inspect.Signature, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> list[Config]:
    """A function of the call's arguments may take just some: by the kernel's names, or else in order."""
    if not callable(configs):
        return listed_configs(configs)
    own = inspect.signature(configs).parameters
    kinds = [each.kind for each in own.values()]
    if list(own) == ["args", "kwargs"] and kinds[0] != Parameter.VAR_POSITIONAL:
        return listed_configs(configs(args, dict(kwargs)))  # as TileLang's benchmarks write it
    defaults = {
        name: each.default for name, each in signature.parameters.items() if each.default is not each.empty
    }
    named = defaults | dict(zip(signature.parameters, args, strict=False)) | dict(kwargs)
    keywords = [
        name for name in own if own[name].kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
    ]
    required = {name for name in keywords if own[name].default is Parameter.empty}
    if Parameter.VAR_POSITIONAL not in kinds:
        by_name = (
            Parameter.POSITIONAL_ONLY not in kinds and required <= named.keys() and own.keys() & named.keys()
        )
        args = () if by_name else args[: sum(kind <= Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)]
    filled = [name for name in own if own[name].kind <= Parameter.POSITIONAL_OR_KEYWORD][: len(args)]
    rest = {name: named[name] for name in keywords if name in named and name not in filled}
    return listed_configs(configs(*args, **rest | dict(kwargs if Parameter.VAR_KEYWORD in kinds else {})))


def keywords_of(config: Config) -> dict[str, Any]:
    return {name: value for name, value in config.items() if name != PASS_CONFIGS}


def tuned_names(configs: Iterable[Config]) -> set[str]:
    return {name for config in configs for name in keywords_of(config)}


def config_text(config: Config) -> str:
    """As it is written on the command line."""
    return " ".join(f"{name}={_value_text(value)}" for name, value in config.items()) or "(defaults)"


def _value_text(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_value_text(key)}: {_value_text(value[key])}" for key in value) + "}"
    if isinstance(value, enum.Enum) and not isinstance(value, str):
        return f"{type(value).__name__}.{value.name}"
    return value.__name__ if inspect.isfunction(value) else str(value)
