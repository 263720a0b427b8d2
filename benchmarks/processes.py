"""Measurements that need a new Python process."""

import json
import os
import subprocess
import sys

from benchmarks import ROOT


def evaluate(setup, expression, **environment):
    """The value of `expression` after the statements of `setup`. It must suit JSON."""
    code = f"{setup}\nvalue = {expression}\nimport json\nprint('\\n' + json.dumps(value))"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=os.environ | environment)
    return json.loads(output.splitlines()[-1])


def seconds(statement, setup="", **environment):
    timed = f"import time\n{setup}\nstart = time.perf_counter()\n{statement}"
    return evaluate(timed, "time.perf_counter() - start", **environment)
