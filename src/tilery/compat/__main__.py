"""`python -m tilery.compat script.py [ARGUMENT...]`, or `-m MODULE`: run a TileLang program as it is."""

import os
import runpy
import sys

from tilery.compat.installing import install

_USAGE = "usage: python -m tilery.compat (SCRIPT | -m MODULE) [ARGUMENT...]"


def main(arguments: list[str]) -> None:
    match arguments:
        case ["-h" | "--help"]:
            print(_USAGE)
        case ["-m", module, *rest]:
            install()
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_] if os.path.isfile(script):
            install()
            sys.argv = arguments
            sys.path[0] = os.path.dirname(os.path.realpath(script))
            runpy.run_path(os.path.abspath(script), run_name="__main__")
        case [script, *_] if not script.startswith("-"):
            sys.exit(f"there is no file {script}\n{_USAGE}")
        case _:
            sys.exit(_USAGE)


if __name__ == "__main__":
    main(sys.argv[1:])
