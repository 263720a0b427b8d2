"""Links a kernel with a private copy of the runtime."""

from __future__ import annotations

import re
import sys

from tilery.abi import Artifact
from tilery.backends import Package, Sources
from tilery.backends.cpu.export.api import emit_interface, source
from tilery.backends.cpu.runtime import library
from tilery.backends.cpu.toolchain import kernel_files, kernel_flags, neighbouring_headers, usable_flags
from tilery.drivers.c_compiler import BuildError, find_c_compiler
from tilery.errors import TargetError

_RUNTIME_FLAGS = (
    *("-O2", "-std=gnu11", "-w", "-fwrapv", "-fno-strict-aliasing"),
    *("-shared", "-fPIC", "-fvisibility=hidden", "-pthread"),
)


def package(artifact: Artifact) -> Package:
    cpu, settings = artifact.cpu, artifact.options.settings
    assert cpu is not None
    name = re.sub(r"\W", "_", settings.kernel_name or artifact.plan.name, flags=re.ASCII)
    sizes_outputs = len(artifact.plan.params) > len(artifact.func.params)
    interface = emit_interface(name, artifact.plan, cpu, sizes_outputs=sizes_outputs)
    sources = Sources(artifact.kernel_source, artifact.host_source, artifact.edited_file)
    files = {
        **kernel_files(sources),
        **library.service_sources(),
        **{file: source(file) for file in ("export.h", "export.c", "ffi.c")},
        "api.c": interface.source,
    }
    library_name = f"lib{name}.so"
    if sys.platform == "darwin":
        linking = [f"-Wl,-install_name,@rpath/{library_name}"]
    else:
        # The pool's threads and the tensors' deleters outlive a dlclose.
        linking = ["-Wl,-z,nodelete", "-ldl"]
    debug = ["-g"] * settings.debug_symbols
    compiler = find_c_compiler(cpu.arch)
    flags = [*kernel_flags(compiler, cpu), *debug, *usable_flags(artifact.options.compile_flags)]
    # Apart, so that the code that checks the processor runs on every processor.
    runtime = [*compiler.feature_flags(()), *_RUNTIME_FLAGS, *debug]
    parts = ["api.c", "export.c", "ffi.c", "pool.c", "call.c", "unit.o"]
    try:
        unit = compiler.build(files, [*flags, *neighbouring_headers(sources), "-c", "unit.c"])
        binary = compiler.build({**files, "unit.o": unit}, [*runtime, *parts, *linking, "-lm"])
    except BuildError as error:
        raise TargetError(
            f"the C compiler {compiler} cannot build {library_name}: {error.first.message}",
            hint="if the message names the kernel, give it another name with KernelSettings(kernel_name=...)",
        ) from error
    others = {f"{name}.h": interface.header} | {f"src/{file}": text for file, text in files.items()}
    return Package(library_name, binary, others, "src/kernel.c", "src/host.c")
