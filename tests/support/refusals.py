"""All that a target may refuse. A test that meets just such a refusal is expected to fail."""

from tilery.backends.gpu.refusals import RefusalError

_WGSL = {"float64", "int64", "uint64"}
ALLOWED = {"vulkan": _WGSL, "webgpu": _WGSL, "metal": {"float64", "int64 atomics", "uint64 atomics"}}
for _kind in ("vulkan", "webgpu", "metal", "opencl"):
    ALLOWED[_kind] = {*ALLOWED.get(_kind, ()), "tensors of addresses"}
# Only CUDA promises that a block which another waits for will run.
_GRID_WAITS = {"T.sync_grid", "loops that poll global memory"}
for _kind in ("vulkan", "webgpu", "metal", "opencl", "hip"):
    ALLOWED[_kind] = ALLOWED.get(_kind, set()) | _GRID_WAITS


def is_expected(error: BaseException, kind: str) -> bool:
    return isinstance(error, RefusalError) and error.feature in ALLOWED.get(kind, ())
