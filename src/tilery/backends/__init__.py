"""The protocol that every back end follows: lower, emit, build and load."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from tilery.abi import Artifact, CompileOptions, KernelDefinition, Plan
from tilery.dtypes import DType
from tilery.ir import PrimFunc
from tilery.passes.runner import Pass

__all__ = ["Backend", "Executable", "ForeignArrays", "NewArray", "Package", "Sources"]

# Allocates an output from its shape, its NumPy dtype and, unless it is contiguous, its strides in elements.
NewArray = Callable[..., Any]


class Sources(NamedTuple):
    kernel: str
    host: str
    edited_file: str | None = None  # as in `Artifact`


class Package(NamedTuple):
    """A back end's share of an export. Files are named by their paths within the folder."""

    library_name: str
    library: bytes
    files: Mapping[str, str]
    kernel_file: str
    host_file: str


class ForeignArrays(NamedTuple):
    """How a direct call takes and makes arrays that are not NumPy's."""

    export: Callable[[Any], object | None]  # gives a DLPack capsule, or None to decline
    new: Callable[[tuple[int, ...], DType], Any]


class Executable(Protocol):
    def run(self, inputs: Sequence[Any], new_array: NewArray) -> list[Any]:
        """Run the plan on inputs that have been checked, scalars as arrays of rank 0. Gives the outputs."""

    def direct_call(self, foreign: ForeignArrays) -> Callable[..., Any] | None:
        """A quick way to make the common calls, if there is one.

        It takes the user's arguments and gives the call's result, or NotImplemented before anything
        has run, if an argument is wrong or needs converting.
        """


class Backend(Protocol):
    """Made afresh from a `CompileOptions` for each use."""

    source_suffix: str  # of a file that holds its device source

    def __init__(self, options: CompileOptions) -> None: ...

    def toolchain(self) -> object:
        """What decides a binary besides the options, for the cache's key. Finding it runs no program."""

    def loads_without_compiling(self) -> bool:
        """Whether all that `load` needs besides an artifact has been built."""

    def pipeline(self, launch: PrimFunc) -> list[Pass]:
        """The passes that lower the function of one launch."""

    def emit(self, plan: Plan, definitions: Sequence[KernelDefinition]) -> Sources: ...

    def build(self, sources: Sources, definitions: Sequence[KernelDefinition]) -> bytes: ...

    def load(self, artifact: Artifact) -> Executable: ...

    def package(self, artifact: Artifact) -> Package:
        """A library that runs with neither Tilery nor a compiler, with its header and sources."""
