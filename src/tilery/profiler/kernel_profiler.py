"""`Profiler`: runs one kernel, or its reference, on generated inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from tilery.arrays.places import kind_of, moved_like
from tilery.arrays.pytorch import is_tensor
from tilery.errors import ArgumentError
from tilery.ir.effects import memory_written
from tilery.ir.nodes import Buffer, PrimFunc
from tilery.profiler.bench import do_bench
from tilery.profiler.compare import torch_assert_close
from tilery.profiler.libraries import for_user, on_device, to_numpy
from tilery.profiler.supply import TensorSupplyType, copy_of, make_arguments, shared_generator
from tilery.targets import Target

Function = Callable[..., Any]


class Profiled(Protocol):
    """What the profiler needs of a kernel."""

    @property
    def prim_func(self) -> PrimFunc: ...

    @property
    def out_idx(self) -> Sequence[int]: ...

    @property
    def target(self) -> Target: ...

    def __call__(self, *args: Any) -> Any: ...


class Profiler:
    """Times and checks a kernel. Times are in milliseconds.

    Generated inputs reach a user's function as PyTorch tensors if PyTorch has been imported and the
    function takes them, and otherwise as NumPy arrays.
    """

    def __init__(
        self, kernel: Profiled, tensor_supply_type: TensorSupplyType = TensorSupplyType.Auto
    ) -> None:
        if not isinstance(tensor_supply_type, TensorSupplyType):
            raise ArgumentError(f"expected a tilery.TensorSupplyType, but got {tensor_supply_type!r}")
        self.func = self.adapter = kernel
        self.supply_type = tensor_supply_type
        self._inputs = [n for n in range(len(kernel.prim_func.params)) if n not in kernel.out_idx]

    def __call__(self, *args: Any) -> Any:
        return self.func(*args)

    def run_once(self, func: Function | None = None) -> Any:
        """Call the kernel, or `func`."""
        return _call(func or self.func, self._generate(), self.func.target)[0]

    def do_bench(
        self,
        func: Function | None = None,
        warmup: float = 25,
        rep: float = 100,
        n_warmup: int = 0,
        n_repeat: int = 0,
        input_tensors: Sequence[Any] | None = None,
        backend: str = "event",
        quantiles: Sequence[float] | None = None,
        return_mode: str = "mean",
        dynamic_symbolic_constraints: Mapping[str, int] | None = None,
    ) -> Any:
        """Time the kernel, or `func`, as `tilery.profiler.do_bench` does."""
        timed, arguments = func or self.func, input_tensors
        if arguments is None:
            arguments = self._generate(dynamic_symbolic_constraints)
            if func is None:
                arguments = on_device(arguments, self.func.target)
            else:
                _, arguments = _call(func, arguments, self.func.target)
        device = None if self.func.target.is_gpu else "cpu"
        return do_bench(
            lambda: timed(*arguments),
            warmup,
            rep,
            n_warmup,
            n_repeat,
            quantiles,
            return_mode=return_mode,
            device=device,
        )

    def assert_allclose(
        self,
        reference_program: Function,
        input_tensors: Sequence[Any] | None = None,
        atol: float = 0.01,
        rtol: float = 0.01,
        max_mismatched_ratio: float = 0.01,
    ) -> None:
        """Compare the kernel's results with those of `reference_program`, skipping any that is None."""
        pairs = zip(*self._run_both(reference_program, input_tensors), strict=True)
        for number, (ours, theirs) in enumerate(pairs):
            if theirs is not None:
                torch_assert_close(
                    ours,
                    theirs,
                    rtol,
                    atol,
                    max_mismatched_ratio,
                    check_dtype=False,
                    base_name=f"the kernel's result {number}",
                    ref_name="the reference's",
                )

    def manual_assert_close(
        self,
        reference_program: Function,
        input_tensors: Sequence[Any] | None = None,
        manual_check_prog: Function | None = None,
    ) -> None:
        """Call `manual_check_prog` with the list of the kernel's results and that of the reference's."""
        if manual_check_prog is None:
            raise ArgumentError(
                "manual_assert_close needs a manual_check_prog", hint="or use assert_allclose"
            )
        manual_check_prog(*self._run_both(reference_program, input_tensors))

    def assert_consistent(self, repeat: int = 10) -> None:
        """Check that `repeat` more runs on the same inputs agree with the first, as a race would not."""
        inputs = self._generate()
        first = self._results([copy_of(argument) for argument in inputs])
        for run in range(2, repeat + 2):
            results = self._results([copy_of(argument) for argument in inputs])
            for result, expected in zip(results, first, strict=True):
                torch_assert_close(result, expected, 1e-5, 1e-8, 0, base_name=f"run {run}", ref_name="run 1")

    def _get_inputs(self) -> list[Any]:
        """Private in name only: TileLang's examples call it."""
        return [for_user(argument, self.func.target) for argument in self._generate()]

    def _generate(self, sizes: Mapping[str, int] | None = None) -> list[Any]:
        func = self.func.prim_func
        return make_arguments(func, self._inputs, sizes or {}, self.supply_type, shared_generator())

    def _run_both(self, reference: Function, given: Sequence[Any] | None) -> tuple[list[Any], list[Any]]:
        """Each gets its own copy of the inputs, in one library, since either may write to them."""
        if given is None:
            inputs = self._generate()
            returned, arguments = _call(reference, inputs, self.func.target)
        else:
            inputs = [to_numpy(argument) for argument in given]
            arguments = _copies_like(inputs, given)
            returned = reference(*arguments)
        ours = self._results(_copies_like(inputs, arguments))
        theirs = self._written(arguments) if returned is None and not self.func.out_idx else _listed(returned)
        if len(ours) != len(theirs):
            raise AssertionError(f"the kernel gives {len(ours)} results, but the reference {len(theirs)}")
        return ours, theirs

    def _results(self, arguments: list[Any]) -> list[Any]:
        """What the kernel returns; for one that returns nothing, the arguments that it writes."""
        returned = self.func(*arguments)
        return _listed(returned) if self.func.out_idx else self._written(arguments)

    def _written(self, arguments: list[Any]) -> list[Any]:
        func = self.func.prim_func
        written = memory_written(func.body)
        params = [func.params[position] for position in self._inputs]
        pairs = zip(params, arguments, strict=True)
        return [argument for param, argument in pairs if isinstance(param, Buffer) and param.data in written]


def _call(function: Function, inputs: list[Any], target: Target) -> tuple[Any, list[Any]]:
    """Call `function` on copies of `inputs` in a library that it takes. Gives its result and the copies."""
    arguments = [for_user(copy_of(argument), target) for argument in inputs]
    try:
        return function(*arguments), arguments
    except (AttributeError, TypeError) as refusal:
        if not any(map(is_tensor, arguments)):
            raise
        # Something else may have imported PyTorch into a program that is written with NumPy.
        arguments = [copy_of(argument) for argument in inputs]
        try:
            return function(*arguments), arguments
        except (AttributeError, TypeError):
            raise refusal from None


def _copies_like(inputs: list[Any], models: Sequence[Any]) -> list[Any]:
    copies = map(copy_of, inputs)
    return [
        moved_like(copy, model) if kind_of(model) else for_user(copy) if is_tensor(model) else copy
        for copy, model in zip(copies, models, strict=True)
    ]


def _listed(returned: Any) -> list[Any]:
    if returned is None:
        return []
    return list(returned) if isinstance(returned, list | tuple) else [returned]
