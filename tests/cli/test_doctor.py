def findings(cli):
    return {finding["name"]: finding for finding in cli("doctor --json")["findings"]}


def test_both_targets_are_tried(cli):
    found = findings(cli)
    assert found["target cpu"]["ok"]
    assert found["target interpreter"]["ok"]


def test_what_is_missing_comes_with_a_hint(cli, monkeypatch):
    monkeypatch.setenv("TILERY_CC", "[no]such-compiler")
    found = findings(cli)
    assert (found["target cpu"]["ok"], found["target interpreter"]["ok"]) == (False, True)
    assert "gcc" in found["C compiler"]["hint"]
    assert "[no]such-compiler" in cli("doctor")
