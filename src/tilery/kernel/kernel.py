"""`Kernel`: a loaded `Artifact` that can be called."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tilery.abi import Artifact, KernelDefinition, Param
from tilery.arrays import dense, places, pytorch
from tilery.backends import Executable, ForeignArrays, NewArray
from tilery.backends.registry import BACKENDS
from tilery.compiler import backend_for, compile_cached
from tilery.compiler.editing import Edit, compile_with_edits, read_edit, with_edit
from tilery.errors import ArgumentError, TileryError, remember_lines
from tilery.ir import PrimFunc
from tilery.kernel.arguments import Aliases, ArgumentChecker
from tilery.kernel.packed import PackedTensors
from tilery.targets import Target

if TYPE_CHECKING:
    from tilery.backends.gpu.host.resources import Resources
    from tilery.profiler import Profiler, TensorSupplyType


class _Variant(NamedTuple):
    """The kernel as compiled for one pattern of aliased and unaligned arguments."""

    executable: Executable
    direct_call: Callable[..., Any]
    aliased: list[tuple[int, int]]  # pairs of arguments that must be one array


class Kernel:
    """A compiled program. Call it with its inputs; it returns nothing, its one output, or a list of them."""

    def __new__(cls, artifact: Artifact | None = None, *arguments: Any, **options: Any) -> Kernel:
        if cls is Kernel and isinstance(artifact, Artifact) and artifact.options.signature is not None:
            from tilery.kernel.notation.kernel import NotationKernel

            return super().__new__(NotationKernel)
        return super().__new__(cls)

    def __init__(self, artifact: Artifact, *, from_cache: bool = False) -> None:
        if not isinstance(artifact, Artifact):
            raise ArgumentError(
                f"a Kernel is made from an Artifact, not from an object of type {type(artifact).__name__}",
                hint="to compile a program, call tilery.compile(program, out_idx, target=...)",
            )
        self.artifact = artifact
        self.from_cache = from_cache
        # A tuner sets these.
        self.config: Mapping[str, Any] | None = None
        self.latency: float | None = None
        self.ref_latency: float | None = None

        if artifact.edited_file is not None:
            remember_lines(artifact.edited_file, artifact.kernel_source)
        self._checker = ArgumentChecker(artifact.plan, artifact.options.target)
        self._plain = self._load(artifact)
        self._packed = PackedTensors(artifact)
        self._direct_call = self._call_packed if self._packed else self._plain.direct_call
        self._variants: dict[tuple[Aliases, tuple[str, ...]], _Variant] = {}
        self._elsewhere: dict[str, Kernel] = {}
        self._last_run = self._plain.executable

    # Calling

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            args = self._checker.in_order(args, kwargs)
        result = self._direct_call(*args)
        return self._call_with_care(args) if result is NotImplemented else result

    def _call_packed(self, *given: Any) -> Any:
        result = self._plain.direct_call(*(args := self._packed.arguments(given)))
        return self._packed.result(self._call_with_care(args) if result is NotImplemented else result)

    def _call_with_care(self, args: tuple[Any, ...]) -> Any:
        for variant in tuple(self._variants.values()):
            if all(max(i, j) < len(args) and args[i] is args[j] for i, j in variant.aliased):
                if (result := variant.direct_call(*args)) is not NotImplemented:
                    return result
        if self.target.is_guess and (other := self._for_arrays(args)) is not None:
            return other(*args)
        inputs, aliases, first_array = self._checker.check(args)
        self._last_run, direct_call, _ = variant = self._variant(inputs, aliases)
        if variant is self._plain and hasattr(direct_call, "run_and_record"):
            arrays = direct_call.run_and_record(args, inputs)
        else:
            arrays = variant.executable.run(inputs, dense.new_array)
        outputs = [places.adopt(array, first_array) for array in arrays]
        return outputs[0] if len(outputs) == 1 else outputs or None

    def _prepare(self, args: Sequence[Any]) -> Callable[[NewArray], list[Any]]:
        """Check and compile what a call needs. The call then takes the allocator of its outputs."""
        inputs, aliases, _ = self._checker.check(self._packed.arguments(tuple(args)))
        executable: Any = self._variant(inputs, aliases).executable
        if self.target.is_gpu:
            with (driver := executable.driver_for(inputs)):
                executable.module(driver)
            return lambda new_array: executable.run(inputs, new_array, is_filled=True)
        return lambda new_array: executable.run(inputs, new_array)

    def _for_arrays(self, args: Sequence[Any]) -> Kernel | None:
        """The same program for the device that holds the arrays, if that is not this kernel's."""
        kind = places.home_of(args)
        if kind is None or kind == self.target.kind or kind not in BACKENDS or self._is_fixed:
            return None
        if kind not in self._elsewhere:
            options = replace(self.artifact.options, target=Target(kind))
            artifact, from_cache = compile_with_edits(self.artifact.func, options)
            self._elsewhere[kind] = Kernel(artifact, from_cache=from_cache)
        return self._elsewhere[kind]

    @property
    def _is_fixed(self) -> bool:
        return self.is_edited or self.artifact.is_exported

    def _variant(self, inputs: Sequence[Any], aliases: Aliases) -> _Variant:
        params = self.artifact.plan.params
        plain: Any = self._plain.executable
        positions = plain.unaligned(inputs) if self.target.is_gpu else ()
        unaligned = tuple(params[position].name for position in positions)
        if not aliases and not unaligned:
            return self._plain
        if self._is_fixed:
            built = "edited source" if self.is_edited else "an export"
            if aliases:
                names = " and ".join(params[position].name for position in aliases[0])
                message = f"{names} are one array, but {built} is built for distinct arrays"
                raise ArgumentError(f"{self.name}: {message}", hint="pass a copy for one of them")
            message = f"{unaligned[0]} is not aligned to 16 bytes, but {built} is built for arrays that are"
            raise ArgumentError(f"{self.name}: {message}", hint="pass a copy of it")
        if (aliases, unaligned) not in self._variants:
            options = replace(self.artifact.options, aliases=aliases, unaligned=unaligned)
            self._variants[aliases, unaligned] = self._load(
                compile_cached(self.artifact.func, options).artifact
            )
        return self._variants[aliases, unaligned]

    def _load(self, artifact: Artifact) -> _Variant:
        executable = backend_for(artifact.options).load(artifact)
        direct_call = executable.direct_call(ForeignArrays(self._checker.exporter.export, pytorch.new_tensor))
        if artifact.options.target.kind in ("cuda", "hip"):
            from tilery.kernel.replay import Replayer

            direct_call = Replayer(executable)  # type: ignore[arg-type]
        slot = artifact.plan.inputs.index
        aliased = [
            (slot(first), slot(other)) for first, *others in artifact.options.aliases for other in others
        ]
        return _Variant(executable, direct_call or _decline, aliased)

    # What it is

    @property
    def name(self) -> str:
        return self.artifact.func.name

    @property
    def prim_func(self) -> PrimFunc:
        return self.artifact.func

    @property
    def params(self) -> list[Param]:
        """Every parameter, the outputs included."""
        return [Param.of(param) for param in self.artifact.func.params]

    @property
    def out_idx(self) -> list[int]:
        return list(self.artifact.plan.outputs)

    @property
    def target(self) -> Target:
        return self.artifact.options.target

    @property
    def pass_configs(self) -> dict[str, Any]:
        return dict(self.artifact.options.pass_configs)

    @property
    def compile_flags(self) -> list[str]:
        return list(self.artifact.options.compile_flags)

    @property
    def remarks(self) -> list[str]:
        """Notes on the slow paths that the compiler took."""
        return list(self.artifact.remarks)

    @property
    def definitions(self) -> list[KernelDefinition]:
        return list(self.artifact.definitions)

    @property
    def definition(self) -> KernelDefinition:
        if len(self.definitions) != 1:
            raise TileryError(
                f"{self.name} has {len(self.definitions)} launches", hint="use kernel.definitions"
            )
        return self.definitions[0]

    @property
    def last_reports(self) -> list[Any]:
        """The simulator's report on each launch of the last call."""
        return list(getattr(self._last_run, "reports", ()))

    @property
    def last_report(self) -> Any:
        """The simulator's report on the last launch, or None."""
        return next(reversed(self.last_reports), None)

    def __reduce__(self) -> tuple[Any, ...]:
        from tilery.kernel.pickling import reduce_kernel

        return reduce_kernel(self)

    def __repr__(self) -> str:
        return f"<Kernel {self.name}({', '.join(param.name for param in self.params)}) on {self.target}>"

    def _repr_html_(self) -> str:
        from tilery.ir.printer.highlighting import highlight

        return highlight(repr(self), self.kernel_source, backend_for(self.artifact.options).source_suffix)

    # Sources

    @property
    def kernel_source(self) -> str:
        return self.artifact.kernel_source

    @property
    def host_source(self) -> str:
        return self.artifact.host_source

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        return self.kernel_source if kernel_only else f"{self.kernel_source}\n{self.host_source}"

    def get_host_source(self) -> str:
        return self.host_source

    def show_source(self, which: str = "kernel") -> None:
        if which not in ("kernel", "host", "both"):
            raise ArgumentError(f'which must be "kernel", "host" or "both", but is {which!r}')
        print(self.host_source if which == "host" else self.get_kernel_source(which == "kernel"))

    def export_sources(
        self, kernel_path: str | PathLike[str] | None = None, host_path: str | PathLike[str] | None = None
    ) -> None:
        if kernel_path is None and host_path is None:
            raise ArgumentError("export_sources needs a kernel_path, a host_path or both, but got neither")
        for path, text in ((kernel_path, self.kernel_source), (host_path, self.host_source)):
            if path is not None:
                _write(path, text)

    # What NVRTC made of a CUDA kernel

    def get_ptx(self) -> str:
        from tilery.backends.cuda.inspection import ptx_of

        return ptx_of(self.artifact)

    def get_sass(self) -> str:
        from tilery.backends.cuda.inspection import sass_of

        return sass_of(self.artifact)

    @property
    def resources(self) -> Resources | None:
        """Registers, spills and shared memory. None on a target other than CUDA and HIP."""
        from tilery.backends.gpu.host.backend import GpuBackend
        from tilery.backends.gpu.host.program import Program

        backend = backend_for(self.artifact.options)
        return backend.resources(Program.of(self.artifact)) if isinstance(backend, GpuBackend) else None

    def show_ptx(self) -> None:
        print(self.get_ptx())

    def show_sass(self) -> None:
        print(self.get_sass())

    def export_ptx(self, path: str | PathLike[str]) -> None:
        _write(path, self.get_ptx())

    def export_sass(self, path: str | PathLike[str]) -> None:
        _write(path, self.get_sass())

    # Editing

    @property
    def is_edited(self) -> bool:
        """Whether `kernel_source` is the user's: by `with_source`, a callback or an override."""
        return self.artifact.edited_file is not None

    def with_source(self, text: str) -> Kernel:
        """A new kernel that runs `text` as its device source. This one stays as it is."""
        return self._with_edit(Edit(text))

    def with_source_file(self, path: str | PathLike[str]) -> Kernel:
        """`with_source` of the file's present contents. Errors name the file's lines."""
        return self._with_edit(read_edit(path))

    def _with_edit(self, edit: Edit) -> Kernel:
        edited = Kernel(with_edit(self.artifact, edit))
        edited.config, edited.latency, edited.ref_latency = self.config, self.latency, self.ref_latency
        return edited

    # Exporting

    def export(self, path: str | PathLike[str]) -> Path:
        """Write a folder that `tilery.load`, `tvm_ffi.load_module` and C programs run with no compiler."""
        from tilery.kernel.export.writing import export_folder

        return export_folder(self, path)

    def export_library(self, kernel_file: str | PathLike[str]) -> None:
        """Write only the shared library of an export."""
        from tilery.kernel.export.writing import export_library

        export_library(self, kernel_file)

    # PyTorch

    def as_torch_op(self, name: str, backward: Kernel | Callable[..., Any] | None = None) -> Any:
        """This kernel as a custom operator, which autograd differentiates by `backward`."""
        from tilery.interop import as_torch_op

        return as_torch_op(self, name, backward)

    # Profiling

    def get_profiler(self, tensor_supply_type: TensorSupplyType | None = None) -> Profiler:
        from tilery.profiler import Profiler, TensorSupplyType

        return Profiler(self, TensorSupplyType.Auto if tensor_supply_type is None else tensor_supply_type)

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        """Call the kernel, or `func`, on generated inputs."""
        return self.get_profiler().run_once(func)

    def get_tuner_result(self) -> dict[str, Any]:
        if self.config is None:
            raise TileryError(f"{self.name} was not tuned", hint="use @autotune, and pass no tuned value")
        return {"latency": self.latency, "config": self.config, "ref_latency": self.ref_latency}

    # TileLang's other names

    @property
    def torch_function(self) -> Callable[..., Any]:
        return self

    @property
    def adapter(self) -> Adapter:
        return Adapter(self)


class Adapter:
    """A kernel under the names of TileLang's adapters."""

    def __init__(self, kernel: Kernel) -> None:
        self.func = kernel
        self.params = kernel.params
        self.result_idx = kernel.out_idx
        self.kernel_global_source = self.device_kernel_source = kernel.kernel_source
        self.host_kernel_source = kernel.host_source
        self.get_kernel_source = kernel.get_kernel_source
        self.get_host_source = kernel.get_host_source

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.func(*args, **kwargs)


def _write(path: str | PathLike[str], text: str) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


def _decline(*args: Any) -> Any:
    return NotImplemented
