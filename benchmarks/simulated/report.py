"""The tables of the simulated devices."""

import statistics
from collections.abc import Sequence

from benchmarks.harness import say, table, take_turns
from benchmarks.simulated.clients import Reading
from benchmarks.simulated.devices import TARGETS
from benchmarks.simulated.rig import Rig

_STREAMS = (1, 8, 32, 128)
_CHAINS = (0, 1, 2, 3, 5)
_PROGRAMS = ("orchestrator", "target", "drafter")
_FAR_MS = 5
_SHARING_TARGETS, _STREAMS_ON_EACH = 4, 8
_REPEATS = 5
_SECONDS = 1.6
_TRIAL_SECONDS = 1.0

Setting = int | None  # the length of a fixed chain, or the planner


def rounds() -> str:
    rows = []
    with Rig("gpu") as rig:
        for streams in (1, 32):
            readings = _in_turns(rig, streams, (0, 3, None))
            rows += [_round_row(rig, streams, setting, readings) for setting in readings]
    with Rig("gpu", _SHARING_TARGETS) as rig:
        streams = _SHARING_TARGETS * _STREAMS_ON_EACH
        readings = _in_turns(rig, streams, (0, None))
        rows += [_round_row(rig, streams, setting, readings) for setting in readings]
    headings = ["Simulated GPU", "Streams", "Tokens a second", "Against plain", "Of what is allowed", "CPU, µs"]
    return table(headings, rows)


def planner() -> str:
    rows = []
    for name, device in TARGETS.items():
        with Rig(name) as rig:
            rows.append([device.title, *(_against_fixed(rig, streams) for streams in _STREAMS)])
            rig.place(drafter_ms=_FAR_MS)
            rows.append([f"{_FAR_MS} ms away", *(_against_fixed(rig, streams) for streams in _STREAMS)])
    return table(["Streams", *map(str, _STREAMS)], rows)


def _in_turns(rig: Rig, streams: int, settings: Sequence[Setting]) -> dict[Setting, list[Reading]]:
    rig.measure(streams, None, _SECONDS)  # in which the planner meets this load for the first time
    return take_turns(settings, _REPEATS, lambda setting, _: rig.measure(streams, setting, _SECONDS))


def _round_row(rig: Rig, streams: int, setting: Setting, readings: dict[Setting, list[Reading]]) -> list[str]:
    reading = sorted(readings[setting], key=lambda each: each.speed)[_REPEATS // 2]
    allowed = max(rig.allowed(streams, chain) for chain in (_CHAINS if setting is None else [setting]))
    cpu_seconds = sum(reading.cpu_seconds[program] for program in _PROGRAMS)
    say(f"{_name(setting)}, {streams} streams: {[round(each.speed) for each in readings[setting]]} tokens a second")
    return [
        _name(setting).capitalize() + (f", {rig.targets} targets" if rig.targets > 1 else ""),
        str(streams),
        f"{reading.speed:,.0f}",
        f"{_ratio(readings[setting], readings[0]):.2f}",
        f"{reading.speed / allowed:.0%}",
        f"{1e6 * cpu_seconds / reading.rounds:,.0f}",
    ]


def _against_fixed(rig: Rig, streams: int) -> str:
    """A short trial picks the best fixed setting, plain included, which then takes turns with the planner."""
    best = max(_CHAINS, key=lambda chain: rig.measure(streams, chain, _TRIAL_SECONDS).speed)
    readings = _in_turns(rig, streams, (None, best))
    ratio = _ratio(readings[None], readings[best])
    speeds = {_name(setting): [round(each.speed) for each in own] for setting, own in readings.items()}
    say(f"{rig.device.title}, {streams} streams: {ratio:.3f}; {speeds}")
    return f"{ratio:.2f} ({best})"


def _ratio(readings: Sequence[Reading], baseline: Sequence[Reading]) -> float:
    return statistics.median(ours.speed / other.speed for ours, other in zip(readings, baseline, strict=True))


def _name(setting: Setting) -> str:
    if setting is None:
        return "the planner"
    return f"a chain of {setting}" if setting else "plain"
