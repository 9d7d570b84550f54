"""A short, deterministic run of each fuzz target, and the fuzzer's command line."""

import re
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fault_injection.fuzz import main, mutate_seed
from tests.fault_injection.fuzz_targets import TARGETS, FuzzTarget

MUTATION_COUNTS = {"decoder": 5000, "paths": 5000, "jobs": 500}


@pytest.mark.parametrize("target_name", TARGETS)
def test_target_matches_oracle_on_mutated_seeds(target_name):
    target, random = TARGETS[target_name], Random(target_name)
    mutations = (mutate_seed(random, target) for _ in range(MUTATION_COUNTS[target_name]))
    for data in [*target.seeds, *mutations]:
        try:
            target.check(data)
        except Exception as error:
            error.add_note(f"The input was {data!r}")
            raise


@pytest.mark.parametrize("target_name", TARGETS)
@settings(max_examples=25)
@given(data=st.data())
def test_target_matches_oracle_on_generated_inputs(target_name, data):
    target = TARGETS[target_name]
    target.check(data.draw(target.strategy))


def test_job_decoder_accepts_chunk_boundary_at_any_offset():
    target = TARGETS["jobs"]
    for seed in target.seeds[-2:]:
        for boundary_offset in range(len(seed) // 2):
            target.check(boundary_offset.to_bytes(2) + seed[2:])


def install_target(monkeypatch, check):
    """Register the target "fake". Only Hypothesis generates inputs of 100 bytes or more for it."""
    target = FuzzTarget(check, seeds=[b"a"], tokens=[b"b"], strategy=st.binary(min_size=100))
    monkeypatch.setitem(TARGETS, "fake", target)


def test_fuzzer_repeats_inputs_when_given_its_printed_seed(monkeypatch, capsys):
    inputs = []
    install_target(monkeypatch, inputs.append)
    assert main(["fake", "--runs=50", "--seed=0"]) == 0
    seed = re.fullmatch(r"Seed: (\d+)\nfake: 50 inputs passed\n", capsys.readouterr().out)[1]
    assert main(["fake", "--runs=50", f"--seed={seed}"]) == 0
    assert inputs[:50] == inputs[50:]


def test_fuzzer_stops_after_duration():
    assert main(["paths", "--duration=0.01"]) == 0


@pytest.mark.parametrize("failing_size", [2, 100], ids=["mutator", "hypothesis"])
def test_fuzzer_saves_failing_input_for_replay(monkeypatch, capsys, tmp_path, failing_size):
    def check_size(data):
        assert len(data) < failing_size

    install_target(monkeypatch, check_size)
    assert main(["fake", f"--output-directory={tmp_path / 'failures'}"]) == 1
    (input_path,) = (tmp_path / "failures").iterdir()
    assert f"fake --replay {input_path}" in capsys.readouterr().out
    with pytest.raises(AssertionError):
        main(["fake", f"--replay={input_path}"])
