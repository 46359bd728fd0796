"""Checks and times the Triton runner on this machine's GPU, within a time limit, and writes one report.

With TRITON_INTERPRET=1 it rehearses on the CPU, with tiny models. It imports only Python's own library, since it runs
before the project is installed.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from benchmarks.gpu.environment import PYTHON, ROOT

_TESTS = ROOT / "tests/draftwire/engine"
_TELLING = "test_invariance.py", "test_steps.py", "test_sampling.py", "test_services.py"
_CUDA_TESTS = "runners/test_conformance.py", "runners/test_torch.py", "backends/test_device_sampler.py"
_GRACE_SECONDS = 4  # in which an interrupted step can say what it has found
_LOG_LINES = 30
_ROUTINE = re.compile(r"INFO \w+: request |^Turn ")


@dataclass
class Step:
    name: str
    title: str
    command: Sequence[str]
    verdict: str = "not run"
    seconds: float = 0.0
    output: str = ""
    log: str = ""
    process: subprocess.Popen[bytes] | None = None

    def run(self, deadline: float) -> None:
        started = time.monotonic()
        if started >= deadline - _GRACE_SECONDS:
            return
        print(f"Started: {self.title}", file=sys.stderr, flush=True)
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": log}
            self.process = process = subprocess.Popen(self.command, cwd=ROOT, process_group=0, **streams)
            try:
                self.verdict = "failed" if process.wait(deadline - _GRACE_SECONDS - started) else "passed"
            except subprocess.TimeoutExpired:
                self.verdict = "out of time"
                process.send_signal(signal.SIGINT)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_GRACE_SECONDS)
            self.end()
            lines = [line for line in _text_of(log).splitlines() if not _ROUTINE.search(line)]
            self.output, self.log = _text_of(output), "\n".join(lines[-_LOG_LINES:])
        self.seconds = time.monotonic() - started
        print(f"{self.verdict.capitalize()}: {self.title}", file=sys.stderr, flush=True)

    def end(self) -> None:
        """With whatever it has left running, which would disturb the timings."""
        process, self.process = self.process, None
        if process:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def section(self) -> str:
        parts = [f"## {self.title}: {self.verdict}", _fenced(self.output) if "pytest" in self.command else self.output]
        if self.log:
            parts.append(f"The end of its log:\n\n{_fenced(self.log)}")
        return "\n\n".join(filter(None, parts))


@dataclass(frozen=True)
class Stage:
    """Its steps run at once, so a stage that times anything has only one."""

    ends_at: float  # as a share of the time limit; a stage that ends sooner leaves the rest to the next
    steps: Sequence[Step]


def plan(folder: str, models: Sequence[str]) -> list[Stage]:
    """`folder` is for the checkpoints, and `models` are the flags that name real ones."""

    def module(name: str, *arguments: str) -> list[str]:
        return [PYTHON, "-m", f"benchmarks.gpu.{name}", *arguments]

    def tests(share_of_cores: float, *arguments: object) -> list[str]:
        workers = min(int(share_of_cores * len(os.sched_getaffinity(0))), 8)
        return [PYTHON, "-m", "pytest", "-q", "--tb=short", f"--numprocesses={workers}", *map(str, arguments)]

    def serving(action: str, *flags: str) -> list[str]:
        return module("serving", action, f"--folder={folder}", *flags)

    triton = _TESTS / "backends/triton"
    others = [f"--ignore={triton / name}" for name in (*_TELLING, "test_compiling.py")]
    install = [sys.executable, "-m", "benchmarks.gpu.environment", "install"]
    checks = [
        Step("exact", "Exactness of the kernels", tests(0.3, *(triton / name for name in _TELLING))),
        # These two also compile what the services are timed on later.
        Step("drafted", "The three programs with a drafter", serving("check", *models)),
        Step("drafted-4", "The same with 4-bit weights", serving("check", "--four-bits")),
        Step("models", "Families, heads, quantized forms and tiles", tests(0.5, triton, *others)),
        Step("cuda", "Conformance on CUDA", tests(0.15, "-k", "cuda", *(_TESTS / name for name in _CUDA_TESTS))),
        Step("compile", "Compiling the kernels that are timed", _silent(module("kernels"))),
        Step("write", "Writing the checkpoints", serving("write", *models)),
    ]
    return [
        Stage(0.25, [Step("install", "The machine", install)]),
        Stage(0.46, checks),
        Stage(0.68, [Step("speed", "Decoding, prefill and rounds", serving("time", *models))]),
        Stage(0.81, [Step("kernels", "Each kernel", module("kernels"))]),
        Stage(0.84, [Step("host", "The host alone", module("host"))]),
        Stage(1.00, [Step("speed-4", "Decoding and prefill with 4-bit weights", serving("time", "--four-bits"))]),
    ]


def run(stages: Sequence[Stage], seconds: float, report: Path) -> bool:
    """The report is written anew after each stage. Only a failure of the first, which installs, stops the others."""
    started, steps = time.monotonic(), [step for stage in stages for step in stage.steps]
    for stage in stages:
        with ThreadPoolExecutor(len(stage.steps)) as pool:
            try:
                list(pool.map(Step.run, stage.steps, [started + stage.ends_at * seconds] * len(stage.steps)))
            finally:  # Ctrl-C reaches only this process
                for step in stage.steps:
                    step.end()
        summary = ["| Step | `--only` | Result | Seconds |", "|---|---|---|---|"]
        summary += [f"| {step.title} | {step.name} | {step.verdict} | {step.seconds:.0f} |" for step in steps]
        sections = [step.section() for step in steps if step.seconds]
        report.write_text("\n\n".join(["# Draftwire on a GPU", "\n".join(summary), *sections]) + "\n")
        if steps[0].verdict != "passed":
            break
    return all(step.verdict == "passed" for step in steps)


def _silent(command: Sequence[str]) -> list[str]:
    return ["sh", "-c", 'exec "$@" >/dev/null', "sh", *command]


def _text_of(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace").strip()


def _fenced(text: str) -> str:
    return f"````\n{text}\n````"


def main() -> None:
    names = [step.name for stage in plan("", ())[1:] for step in stage.steps]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=ROOT / ".benchmarks/gpu.md", help="where it goes")
    parser.add_argument("--minutes", type=float, default=9.5, help="the time limit (default: %(default)s)")
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="these steps")
    parser.add_argument("--model", help="a real target, in place of random weights with the shapes of Qwen3-8B")
    parser.add_argument("--draft-model", default="Qwen/Qwen3-0.6B", help="for --model (default: %(default)s)")
    options = parser.parse_args()
    models = [f"--model={options.model}", f"--draft-model={options.draft_model}"] if options.model else []
    os.environ.update(PYTHONUNBUFFERED="1", OMP_WAIT_POLICY="passive")
    if not options.model:
        os.environ["HF_HUB_OFFLINE"] = "1"
    options.report.parent.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory(prefix="draftwire-") as folder:
        install, *stages = plan(folder, models)
        chosen = [Stage(each.ends_at, [step for step in each.steps if step.name in options.only]) for each in stages]
        chosen = [stage for stage in chosen if stage.steps]
        # Those that are chosen have all the time between them.
        chosen = [Stage(stage.ends_at / chosen[-1].ends_at, stage.steps) for stage in chosen]
        passed = run([install, *chosen], 60 * options.minutes, options.report)
    print(options.report.read_text())
    print(f"The report is in {options.report}", file=sys.stderr)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
