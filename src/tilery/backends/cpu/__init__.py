"""The CPU back end: lowering, C source, and the runtime that runs it."""
