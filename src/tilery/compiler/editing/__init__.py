"""The user's changes to generated source. Each turns one `Artifact` into another, after the cache."""

from __future__ import annotations

from tilery import settings
from tilery.abi import Artifact, CompileOptions
from tilery.compiler.cached import Compiled, compile_cached
from tilery.compiler.editing.callbacks import post_processed, register_callback
from tilery.compiler.editing.edits import Edit, read_edit, with_edit
from tilery.ir import PrimFunc

__all__ = ["Edit", "compile_with_edits", "read_edit", "register_callback", "with_edit"]


def compile_with_edits(func: PrimFunc, options: CompileOptions) -> Compiled:
    """`compile_cached`, then the target's callback, then TILERY_DUMP_DIR, then TILERY_OVERRIDE_DIR."""
    compiled = compile_cached(func, options)
    edit = _chosen_edit(compiled.artifact)
    if edit.text == compiled.artifact.kernel_source:
        return compiled
    return Compiled(with_edit(compiled.artifact, edit), from_cache=False)


def _chosen_edit(generated: Artifact) -> Edit:
    source = post_processed(generated.kernel_source, generated.options.target)
    dumps, overrides = settings.dump_dir(), settings.override_dir()
    if dumps or overrides:
        from tilery.compiler.editing.directories import dump, find_override

        if dumps:
            dump(generated, source, dumps)
        if overrides and (override := find_override(generated, source, overrides)):
            return override
    return Edit(source)
