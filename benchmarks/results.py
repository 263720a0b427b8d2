"""What was measured, and its file. A report holds runs on one machine, and each section's latest results."""

import json
from dataclasses import asdict, dataclass, field, replace

FORMAT = 1

SPEED = "the peer's time over ours"
COST = "our time over the peer's"
SECONDS = "seconds"


class ReportError(Exception):
    pass


@dataclass(frozen=True)
class Result:
    """One figure. In a table, `work` is its row and `variant` its column."""

    work: str
    value: float
    unit: str
    variant: str = ""
    input: str = ""  # results that differ only in this share a cell
    peer: str = ""
    fastest_peer: str = ""
    seconds: float | None = None
    peer_seconds: float | None = None
    median_of_rounds: float | None = None  # far from `value` if the machine was noisy
    was_crowded: bool = False  # in every turn, ours or a peer's threads waited for cores
    flops: float | None = None
    bytes: float | None = None  # the least that must be read and written
    bound: str = ""  # "FMA" or "memory", whichever would take longer at its peak
    share: float | None = None  # of that peak


@dataclass
class Section:
    results: list[Result] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # what, and why
    failure: str = ""


@dataclass
class Run:
    date: str
    versions: dict[str, str]
    settings: dict[str, object]
    peaks: dict[str, float] = field(default_factory=dict)  # per second: "FMA" in flops, "memory" in bytes
    sections: dict[str, Section] = field(default_factory=dict)


@dataclass
class Report:
    machine: dict[str, object]
    runs: list[Run] = field(default_factory=list)

    @property
    def sections(self):
        return {name: section for run in self.runs for name, section in run.sections.items()}

    def updated(self, run):
        """With `run`'s sections in place of any earlier ones of the same names."""
        earlier = (
            replace(
                old, sections={name: old.sections[name] for name in old.sections if name not in run.sections}
            )
            for old in self.runs
        )
        return Report(self.machine, [*(old for old in earlier if old.sections), run])


def write(report, verdicts, path):
    """The verdicts are for the file's readers. `read` leaves them out, since they follow from the results."""
    content = {"format": FORMAT, "goals": [*map(_as_json, verdicts)], **_as_json(report)}
    path.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n", "utf-8")


def _as_json(record):
    def entries(pairs):
        return {
            name: float(f"{value:.5g}") if isinstance(value, float) else value
            for name, value in pairs
            if value not in (None, "")
        }

    return asdict(record, dict_factory=entries)


def read(path):
    try:
        content = json.loads(path.read_text("utf-8"))
        if content["format"] != FORMAT:
            raise ReportError(f"{path} has the format {content['format']!r}, but this reads {FORMAT}")
        return Report(content["machine"], [_run(**each) for each in content["runs"]])
    except OSError as error:
        raise ReportError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ReportError(f"{path} is no benchmark report ({type(error).__name__}: {error})") from None


def _run(sections, **fields):
    return Run(**fields, sections={name: _section(**each) for name, each in sections.items()})


def _section(results, **fields):
    return Section([Result(**each) for each in results], **fields)
