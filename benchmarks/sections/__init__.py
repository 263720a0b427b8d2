"""What there is to measure. A section is a function of a `Bench`, listed in its module's `SECTIONS`."""

import importlib

MODULES = (
    "ops",
    "model",
    "dense",
    "schedules",
    "sparse",
    "overhead",
    "compile",
    "fibers",
    "simulator",
    "tilelang",
)
# It is slow, and needs TileLang and nvcc.
ONLY_WHEN_NAMED = "tilelang"


def catalogue():
    return {
        f"{module}.{function.__name__}": function
        for module in MODULES
        for function in importlib.import_module(f"{__name__}.{module}").SECTIONS
    }


def select(names):
    """The sections that have one of these names, or whose module does."""
    wanted = {*names} or {*MODULES} - {ONLY_WHEN_NAMED}
    return {name: each for name, each in catalogue().items() if wanted & {name, name.partition(".")[0]}}


def listing():
    lines = [
        f"  {module:11}{' '.join(name.removeprefix(module) for name in select([module]))}"
        + "  (only when named)" * (module == ONLY_WHEN_NAMED)
        for module in MODULES
    ]
    return "\n".join(["sections:", *lines])
