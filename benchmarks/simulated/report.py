"""The tables of the simulated devices."""

import statistics
from collections.abc import Sequence

from benchmarks.harness import say, table
from benchmarks.simulated.clients import Reading
from benchmarks.simulated.devices import TARGETS
from benchmarks.simulated.rig import Rig

_STREAMS = (1, 8, 32)
_CHAINS = (0, 1, 2, 3, 5)
_PROGRAMS = ("orchestrator", "target", "drafter", "client")
_FAR_MS = 5
_REPEATS = 3
_SECONDS = 3.0
_TRIAL_SECONDS = 1.5


def rounds() -> str:
    with Rig("gpu") as rig:
        rows = [
            _round_row(rig, streams, chain) for streams in (1, 32) for chain in (0, _best_chain(rig, streams), None)
        ]
        rig.move_target(_FAR_MS)
        rows.append(_round_row(rig, 1, 0, f", the target {_FAR_MS} ms away"))
    headings = ["Simulated GPU", "Streams", "Tokens a second", "Of what is allowed", *map(str.title, _PROGRAMS)]
    return table(headings, rows)


def planner() -> str:
    rows = []
    for name, device in TARGETS.items():
        with Rig(name) as rig:
            rows.append([device.title, *(_against_fixed(rig, streams) for streams in _STREAMS)])
    loads = [f"{streams} stream{'s' * (streams > 1)}" for streams in _STREAMS]
    return table(["Simulated: the planner against the best fixed setting", *loads], rows)


def _best_chain(rig: Rig, streams: int) -> int:
    return max(_CHAINS, key=lambda chain: rig.allowed(streams, chain))


def _round_row(rig: Rig, streams: int, chain: int | None, remark: str = "") -> list[str]:
    reading = _median([rig.measure(streams, chain, _SECONDS) for _ in range(_REPEATS)])
    allowed = rig.allowed(streams, _best_chain(rig, streams) if chain is None else chain)
    name = f"{_setting(chain).capitalize()}{remark}"
    say(f"{name}, {streams} streams: {reading.speed:.0f} tokens a second")
    cpu = [reading.cpu_seconds[program] for program in _PROGRAMS]
    costs = [f"{1e6 * seconds / reading.rounds:,.0f} µs, {seconds / reading.seconds:.0%}" for seconds in cpu]
    return [name, str(streams), f"{reading.speed:,.0f}", f"**{reading.speed / allowed:.0%}**", *costs]


def _against_fixed(rig: Rig, streams: int) -> str:
    """A short trial picks the setting, which then takes turns with the planner."""
    best = max(_CHAINS, key=lambda chain: rig.measure(streams, chain, _TRIAL_SECONDS).speed)
    ratios = []
    for pair in range(_REPEATS):
        speeds = {
            chain: rig.measure(streams, chain, _SECONDS).speed for chain in [None, best][:: -1 if pair % 2 else 1]
        }
        ratios.append(speeds[None] / speeds[best])
    say(f"{rig.device.title}, {streams} streams, against {_setting(best)}: {[round(ratio, 2) for ratio in ratios]}")
    return f"**{statistics.median(ratios):.2f}** of {_setting(best)}"


def _setting(chain: int | None) -> str:
    return "the planner" if chain is None else f"a chain of {chain}" if chain else "plain"


def _median(readings: Sequence[Reading]) -> Reading:
    return sorted(readings, key=lambda reading: reading.speed)[len(readings) // 2]
