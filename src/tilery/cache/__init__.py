"""The disk cache of compiled kernels."""

from tilery.cache.entry import Entry
from tilery.cache.identity import code_digest, machine_fingerprint, program_digest
from tilery.drivers.private_files import make_private_directory, read_private, write_atomically

__all__ = [
    "Entry",
    "code_digest",
    "machine_fingerprint",
    "make_private_directory",
    "program_digest",
    "read_private",
    "write_atomically",
]
