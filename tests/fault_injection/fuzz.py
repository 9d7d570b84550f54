"""Fuzz the command decoder, the path policy and the job decoder.

    python -m tests.fault_injection.fuzz [TARGET ...] [--duration SECONDS] [--runs N] [--seed N]
    python -m tests.fault_injection.fuzz TARGET --replay FILE

Each target compares the product with an oracle, and any exception is a failure. Inputs come
alternately from a seeded mutator and from Hypothesis. A failing input is printed and saved.
"""

import argparse
import secrets
import signal
import sys
import tempfile
import traceback
from pathlib import Path
from random import Random

import hypothesis
from hypothesis import HealthCheck, Phase, given, settings

from settleq.internal.deadline import Deadline
from tests.fault_injection.fuzz_targets import MAX_INPUT_BYTES, TARGETS, FuzzTarget

DEFAULT_DURATION_SECONDS = 40
INPUT_TIMEOUT_SECONDS = 20
MUTATIONS_PER_ROUND = 5000
HYPOTHESIS_EXAMPLES_PER_ROUND = 100


def mutate_seed(random: Random, target: FuzzTarget) -> bytes:
    """Return one of the seeds of `target`, with one to three random splices."""
    data = random.choice(target.seeds)
    for _ in range(random.randint(1, 3)):
        start = random.randint(0, len(data))
        end = start + random.choice([0, 0, 0, 1, 4, len(data)])
        copied_slice = data[random.randint(0, start) : start]
        replacement = random.choice(
            [*random.choices(target.tokens, k=4), copied_slice, random.randbytes(1), b""]
        )
        data = data[:start] + replacement + data[end:]
    return data[:MAX_INPUT_BYTES]


class Fuzzer:
    """A run of one target. `seed` determines the sequence of inputs, and the limits truncate it."""

    def __init__(self, target: FuzzTarget, seed: int, duration: float, max_runs: int) -> None:
        self._target = target
        self._random = Random(seed)
        self._deadline = Deadline(duration)
        self._max_runs = max_runs
        self.run_count = 0
        self.last_input = b""
        """The failing input, if `run` raised. Hypothesis runs its shrunk example last."""

    def run(self) -> None:
        """Check inputs until a limit is reached, or raise the first failure."""
        previous_handler = signal.signal(signal.SIGPROF, _raise_input_timeout)
        try:
            for data in self._target.seeds[: self._max_runs]:
                self._check_input(data)
            while not self._is_finished():
                self._run_mutator()
                self._run_hypothesis()
        finally:
            signal.signal(signal.SIGPROF, previous_handler)

    def _is_finished(self) -> bool:
        return self.run_count >= self._max_runs or self._deadline.is_expired

    def _run_mutator(self) -> None:
        for _ in range(MUTATIONS_PER_ROUND):
            if self._is_finished():
                return
            self._check_input(mutate_seed(self._random, self._target))

    def _run_hypothesis(self) -> None:
        if self._is_finished():
            return

        @hypothesis.seed(self._random.getrandbits(64))
        @settings(
            max_examples=min(HYPOTHESIS_EXAMPLES_PER_ROUND, self._max_runs - self.run_count),
            phases=[Phase.generate, Phase.shrink],
            database=None,
            deadline=None,
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        )
        @given(self._target.strategy)
        def check_example(data: bytes) -> None:
            self._check_input(data[:MAX_INPUT_BYTES])

        check_example()

    def _check_input(self, data: bytes) -> None:
        self.run_count += 1
        self.last_input = data
        # The timer counts CPU time, so that an overloaded machine does not look like a hang.
        signal.setitimer(signal.ITIMER_PROF, INPUT_TIMEOUT_SECONDS)
        try:
            self._target.check(data)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)


def _raise_input_timeout(*_: object) -> None:
    raise TimeoutError(f"One input used over {INPUT_TIMEOUT_SECONDS} seconds of CPU time.")


def fuzz_target(target_name: str, options: argparse.Namespace) -> bool:
    """Fuzz `target_name` within the limits in `options`, and return whether it passed."""
    fuzzer = Fuzzer(TARGETS[target_name], options.seed, options.duration, options.runs)
    try:
        fuzzer.run()
    except Exception:
        traceback.print_exc()
        input_path = save_input(target_name, fuzzer.last_input, options.output_directory)
        print(
            f"{target_name}: FAILED after {fuzzer.run_count} inputs, on {fuzzer.last_input!r}\n"
            f"Replay: python -m tests.fault_injection.fuzz {target_name} --replay {input_path}",
            flush=True,
        )
        return False
    print(f"{target_name}: {fuzzer.run_count} inputs passed", flush=True)
    return True


def save_input(target_name: str, data: bytes, output_directory: Path | None) -> Path:
    """Write `data` to a new file in `output_directory`, or else in the temporary directory."""
    if output_directory:
        output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(
        prefix=f"settleq-{target_name}-", dir=output_directory, delete=False
    ) as file:
        file.write(data)
    return Path(file.name)


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("targets", nargs="*", choices=list(TARGETS), help="default: all")
    parser.add_argument(
        "--duration",
        type=float,
        default=DEFAULT_DURATION_SECONDS,
        metavar="SECONDS",
        help="the time limit of each target (default: %(default)s)",
    )
    parser.add_argument(
        "--runs", type=int, default=sys.maxsize, metavar="N", help="the input limit of each target"
    )
    parser.add_argument(
        "--seed", type=int, default=1, metavar="N", help="0 picks a random seed (default: 1)"
    )
    parser.add_argument(
        "--output-directory",
        type=Path,
        metavar="PATH",
        help="where to save failing inputs (default: the temporary directory)",
    )
    parser.add_argument("--replay", type=Path, metavar="FILE", help="check only this saved input")
    options = parser.parse_args(arguments)
    if not (options.duration > 0 and options.runs > 0):
        parser.error("--duration and --runs must be greater than 0")
    if options.replay and len(options.targets) != 1:
        parser.error(f"--replay requires exactly one target, got {len(options.targets)}")
    options.seed = options.seed or 1 + secrets.randbits(32)
    return options


def main(arguments: list[str] | None = None) -> int:
    options = parse_options(arguments)
    if options.replay:
        TARGETS[options.targets[0]].check(options.replay.read_bytes())
        print(f"{options.targets[0]}: {options.replay} passed")
        return 0
    print(f"Seed: {options.seed}", flush=True)
    results = [fuzz_target(target_name, options) for target_name in options.targets or TARGETS]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
