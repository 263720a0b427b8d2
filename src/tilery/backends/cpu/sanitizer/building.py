"""Builds the sanitised program of a kernel."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from tilery.abi import Artifact
from tilery.backends import Sources
from tilery.backends.cfamily.text import without_comments
from tilery.backends.cpu import edited
from tilery.backends.cpu.device import symbol
from tilery.backends.cpu.scratch import tiles_of
from tilery.backends.cpu.toolchain import kernel_flags, neighbouring_headers, usable_flags
from tilery.drivers.c_compiler import BuildError, CCompiler, find_c_compiler, system_c_compilers
from tilery.errors import TargetError

# Without -no-pie, older sanitisers crash at random under a recent Linux's address randomisation.
_FLAGS = ("-O1", "-g", "-fno-omit-frame-pointer", "-fsanitize=address")
_LINKING = (("-no-pie",), ())
_TILE = re.compile(r"\(block->scratch \+ (\d+)\)")

# <stdlib.h> is left out, since it has names such as `div` that a kernel may have too.
_UNIT = """\
static char *tl_tile_at(__INT64_TYPE__ offset);
#include "edited.c"
#include "host.c"
#include <stdio.h>
int posix_memalign(void **, size_t, size_t);
void *calloc(size_t, size_t), free(void *);
enum {{ TL_PARAMETERS = {parameters} }};
static const struct {{ tl_block_task *task; int64_t offset, bytes; }} tl_tiles[] = {{{tiles}{{0}}}};
#include "main.c"
"""


class Tile(NamedTuple):
    launch: str
    name: str
    offset: int
    size_bytes: int


def build_program(artifact: Artifact) -> tuple[bytes, list[Tile]]:
    """The program, and the tiles that it allocates apart. It reports lines of `edited.DIAGNOSED_FILE`."""
    assert artifact.cpu is not None
    tiles = _separable_tiles(artifact)
    source = _TILE.sub(r"tl_tile_at(\1)", artifact.kernel_source) if tiles else artifact.kernel_source
    rows = "".join(f"{{tl_host_{tile.launch}_task, {tile.offset}, {tile.size_bytes}}}, " for tile in tiles)
    files = {
        "edited.c": edited.buildable(source, edited.DIAGNOSED_FILE, keeps_python_lines=False),
        "host.c": artifact.host_source,
        "main.c": Path(__file__).with_name("main.c").read_text(encoding="utf-8"),
        "unit.c": _UNIT.format(parameters=len(artifact.plan.params), tiles=rows),
    }
    compiler, linking = _sanitizing_compiler()
    headers = neighbouring_headers(Sources(source, artifact.host_source, artifact.edited_file))
    flags = [*kernel_flags(compiler, artifact.cpu), *usable_flags(artifact.options.compile_flags), *headers]
    try:
        return compiler.build(files, [*flags, *_FLAGS, *linking, "unit.c", "-lm"]), tiles
    except BuildError as error:
        raise TargetError(
            f"the C compiler {compiler} cannot build {artifact.func.name} with AddressSanitizer: "
            f"{error.first.message}"
        ) from None


def _separable_tiles(artifact: Artifact) -> list[Tile]:
    """All the tiles, if the source reaches its scratch memory only at their offsets. Else none."""
    tiles = []
    for definition in artifact.definitions:
        for name, offset, size_bytes in tiles_of(definition):
            if offset is None or size_bytes is None:
                return []
            tiles.append(Tile(symbol(definition), name, offset, size_bytes))
    code = without_comments(artifact.kernel_source)
    offsets = sorted(map(int, _TILE.findall(code)))
    is_as_generated = offsets == sorted(tile.offset for tile in tiles)
    is_only_use = len(re.findall(r"(->|\.)\s*scratch\b", code)) == len(offsets)
    are_distinct = len({(tile.launch, tile.offset) for tile in tiles}) == len(tiles)
    return tiles if is_as_generated and is_only_use and are_distinct else []


def _sanitizing_compiler() -> tuple[CCompiler, tuple[str, ...]]:
    for compiler in dict.fromkeys([find_c_compiler(), *system_c_compilers()]):
        for linking in _LINKING:
            try:
                compiler.build({"probe.c": "int main(void) { return 0; }\n"}, [*_FLAGS, *linking, "probe.c"])
            except BuildError:
                continue
            return compiler, linking
    raise TargetError(
        "no C compiler here has AddressSanitizer's library",
        hint="install GCC, or Clang with its compiler-rt; ziglang does not include it",
    )
