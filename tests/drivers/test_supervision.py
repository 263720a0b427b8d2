import signal
import subprocess
import threading

import pytest

from tilery.drivers.supervision import run_tool


def test_an_interrupt_while_a_tool_starts_ends_it(monkeypatch):
    started, start = [], subprocess.Popen

    def interrupted(*arguments, **options):
        started.append(start(*arguments, **options))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return started[0]

    monkeypatch.setattr(subprocess, "Popen", interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_tool(["sleep", "30"])
    finally:
        signal.signal(signal.SIGINT, handler)
    assert started[0].wait() == -signal.SIGKILL
