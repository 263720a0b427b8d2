"""A kernel is the same object however it was obtained."""

import pickle

import pytest

from support import observing
from support.programs import run_python
from support.toolchains import require_module

# Each is evaluated in a new process, after this one has compiled the kernel, or tuned it.
ROUTES = {
    "fresh": "(tilery.disable_cache(), compiled(kind))[1]",
    "cache": "compiled(kind)",
    "tuner": "(shutil.rmtree(tilery.settings.cache_dir() / 'tuning'), tuned(kind))[1]",
    "record": "tuned(kind)",
    "pickle": "pickle.loads(Path('kernel.pickle').read_bytes())",
    "export": "tilery.load('export')",
}
CASES = [("tiles", route) for route in ROUTES]
CASES += [("notation", route) for route in ("fresh", "cache", "pickle", "export")]
CASES += [("cuda-sim", route) for route in ("cache", "record", "pickle", "export")]
TUNED = ("config", "latency", "ref_latency")


@pytest.mark.parametrize("kind, route", CASES)
def test_every_public_attribute_and_result_is_the_same(kind, route, tmp_path, monkeypatch):
    if kind == "cuda-sim":
        require_module("cuda")
    monkeypatch.chdir(tmp_path)
    # The new process does not verify passes, and would not share this one's entries.
    monkeypatch.setattr("tilery.passes.runner.verify_by_default", False)
    original = observing.compiled(kind)
    expected = observing.observe(original)
    assert expected["result"][1] == (observing.A @ observing.B).tolist() and original.remarks
    assert {"kernel_source", "host_source", "definitions", "wrong shape"} <= expected.keys()
    assert expected["adapter"]["kernel_global_source"] == original.kernel_source
    if kind != "notation" and route not in ("fresh", "cache"):
        original = observing.tuned(kind)
        expected |= {name: getattr(original, name) for name in TUNED}
        assert original.config == {"block": 16} and original.latency > 0 and original.ref_latency > 0
    (tmp_path / "kernel.pickle").write_bytes(pickle.dumps(original))
    if route == "export":
        original.export("export")

    run_python(f"""
        import pickle, shutil
        from pathlib import Path
        from support.observing import compiled, observe, tuned
        kind = {kind!r}
        Path("seen.pickle").write_bytes(pickle.dumps(observe({ROUTES[route]})))
    """)
    seen = pickle.loads((tmp_path / "seen.pickle").read_bytes())

    expected["from_cache"] = route != "fresh"
    if route == "tuner":  # It timed the kernel again.
        assert seen["latency"] > 0 and seen["ref_latency"] > 0
        expected |= {name: seen[name] for name in ("latency", "ref_latency")}
    if (kind, route) == ("cuda-sim", "export"):  # It counts by the lines of its CUDA source.
        for observed in (seen, expected):
            del observed["last_report"]["by_line"], observed["last_reports"][0]["by_line"]
    assert seen == expected
