"""Forecast steps, their calibration, and schedules of a job's own."""

import io
import itertools
import shutil
import statistics

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from harness.full_size import configuration, picture
from harness.single_files import folder_tensors
from harness.small_checkpoint import difference, psnr
from inkmill.cli.checks.parity import Diffusers
from inkmill.cli.main import main
from inkmill.pipeline.catalog import open_model
from inkmill.pipeline.diffusion.request.computed_steps import TWENTY_OF_FORTY, general_steps
from inkmill.pipeline.diffusion.runtime import sampler
from inkmill.pipeline.diffusion.runtime.calibration import best_steps, calibrate
from inkmill.pipeline.diffusion.task import Computed
from inkmill.pipeline.errors import InputError
from inkmill.pipeline.family import Limits
from inkmill.worker.native.ticket import Ticket
from tests.pipeline.diffusion.runtime.test_engine import spy
from tests.pipeline.diffusion.test_model import plan


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = shutil.copytree(configuration(), tmp_path_factory.mktemp("hub") / "Qwen-Image-2.1")
    return open_model(str(folder), None, Limits())


def test_a_forecast_lies_on_the_line_through_the_latest_two_computed_steps():
    history = [Computed(2, [torch.tensor([1.0])]), Computed(5, [torch.tensor([7.0])])]
    assert [float(sampler.forecast(history, step)[0]) for step in (6, 9)] == pytest.approx([9, 15])


def test_the_transformer_runs_on_the_listed_steps_and_the_output_layer_on_all(bench, monkeypatch):
    denoiser, request = bench.engine.denoiser, {"num_inference_steps": 8, "true_cfg_scale": 4}
    exact = bench.draw([picture(0, 64, 64)], **request)
    assert bench.draw([picture(0, 64, 64)], **request, steps_computed=list(range(8))) == exact
    passes, read = spy(monkeypatch, denoiser, "advance"), spy(monkeypatch, denoiser, "read_out")
    forecasts = spy(monkeypatch, sampler, "forecast")
    assert bench.draw([picture(0, 64, 64)], **request, steps_computed=[5, 0, 1, 2]) != exact
    assert [moves[0].step for (moves,) in passes] == [0, 1, 2, 5]
    assert [step for _, _, step in read[::2]] == list(range(8))
    used = [([computed.step for computed in history], step) for history, step in forecasts]
    assert used == [([1, 2], 3), ([1, 2], 4), ([2, 5], 6), ([2, 5], 7)]


def test_the_cost_and_what_is_left_of_it_count_only_computed_steps(published, bench):
    whole, half = plan(published).cost, plan(published, steps_computed=20).cost
    assert 0.5 < half / whole < 0.52
    ticket = Ticket(bench.start(num_inference_steps=8, steps_computed=[0, 1, 6]), begun=True)
    costs, left = ticket.task.recipe.costs, []
    for _ in range(3):
        left.append((ticket.remainder.cost_left - costs.finish) / costs.step)
        bench.engine.step(ticket.task.samples)
    bench.engine.release(ticket.task)
    assert left == pytest.approx([3, 2, 1])


def test_published_steps_are_used_only_where_they_apply(published):
    chosen = plan(published, steps_computed=12)
    assert (chosen.input["steps_computed"], chosen.warnings) == (
        [0, 1, 2, 4, 6, 9, 13, 18, 23, 29, 34, 38],
        [],
    )
    others = [
        {"true_cfg_scale": 4},
        {"size": "512x512"},
        {"num_inference_steps": 30},
        {"terminal_shift": False},
        {"shift": 3},
    ]
    for other in [*others, {"files": [picture(0)]}]:
        assert "inkmill calibrate" in plan(published, steps_computed=12, **other).warnings[0]
    fine_tune = open_model(str(configuration()), None, Limits())
    assert "inkmill calibrate" in plan(fine_tune, steps_computed=12).warnings[0]
    assert plan(published, steps_computed=40).input["steps_computed"] is None


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 200).flatmap(lambda steps: st.tuples(st.just(steps), st.integers(1, steps))))
def test_the_general_choice_has_the_count_that_was_asked_for(pair):
    steps, count = pair
    chosen = general_steps(steps, count)
    assert (len(chosen), chosen[:2]) == (count, [0, 1][:count])
    assert chosen == sorted(set(chosen) & set(range(steps)))
    assert general_steps(40, 20) == list(TWENTY_OF_FORTY)


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"steps_computed": 41}, "from 1 to the job's 40"),
        ({"steps_computed": 0}, "from 1 to"),
        ({"steps_computed": [1, 2]}, "include step 0"),
        ({"steps_computed": []}, "include step 0"),
        ({"steps_computed": [0, 4], "sigmas": [1, 0.5]}, "numbered up to 1"),
        ({"steps_computed": [0, -1]}, "a list of step numbers"),
        ({"steps_computed": [0, True]}, "a list of step numbers"),
        ({"steps_computed": "half"}, "should be a count"),
        ({"steps_computed": 9, "step_cache": 0.1}, "one or the other"),
        ({"sigmas": []}, "at least 1"),
        ({"sigmas": [1, 0.5, 0]}, "The 0 that ends a schedule is left out"),
        ({"sigmas": [14.6, 1]}, "at most 1"),
        ({"sigmas": [0.5, 0.75]}, "lower than the one before"),
        ({"sigmas": np.linspace(1, 0.1, 201).tolist()}, "at most 200"),
    ],
)
def test_a_schedule_that_cannot_be_followed_is_refused(published, request_, message):
    with pytest.raises(InputError, match=message):
        plan(published, **request_)


@pytest.mark.parametrize("terminal_shift", [True, False])
def test_sigmas_draw_what_they_do_in_diffusers(bench, terminal_shift):
    request = {"prompt": "kite", "seed": 3, "resolution": 64, "sigmas": [1, 0.9375, 0.75, 0.25]}
    reference, file = Diffusers(bench.model, None, "cpu", "fp32"), io.BytesIO()
    if not terminal_shift:
        reference.pipeline.scheduler.register_to_config(shift_terminal=None)
    reference.draw(request).save(file, "png")
    assert difference(bench.draw(**request, terminal_shift=terminal_shift), file.getvalue()) < 0.05
    assert difference(bench.draw(**request, terminal_shift=not terminal_shift), file.getvalue()) > 2


def test_the_dynamic_program_finds_what_trying_everything_does():
    steps = 8
    errors = np.random.default_rng(0).random((steps, steps, steps + 1))

    def total(path):
        return sum(errors[triple] for triple in zip(path, path[1:], [*path[2:], steps], strict=False))

    for count, found in best_steps(errors).items():
        if count > 1:
            paths = ([0, 1, *rest] for rest in itertools.combinations(range(2, steps), count - 2))
            assert found == min(paths, key=total)


def test_calibrated_steps_beat_even_ones_and_the_step_cache_at_the_same_count(sandbox):
    steps, count = 20, 7
    usual = {"num_inference_steps": steps, "resolution": 96}
    samples = ["a blue diamond on a pink background", "a small purple star on a white background"]
    tasks = [
        sandbox.task(prompt=each, seed=99, steps_computed=list(range(steps)), **usual) for each in samples
    ]
    calibrated = calibrate(sandbox.engine, tasks).steps[count]
    jobs = [
        usual | {"prompt": f"a large {each} on a black background"}
        for each in ("red circle", "green square", "yellow star")
    ]
    exact = [sandbox.draw(**job) for job in jobs]

    def score(**skipping):
        tasks, passes = [sandbox.start(**job, **skipping) for job in jobs], 0
        while batch := [task.samples[0] for task in tasks if task.samples[0].step < steps]:
            sandbox.engine.step(batch)
            passes += len(batch) / len(jobs)
        return statistics.mean(map(psnr, sandbox.finish(*tasks), exact)), passes

    best, _ = score(steps_computed=calibrated)
    even, _ = score(steps_computed=np.linspace(0, steps - 1, count).round().astype(int).tolist())
    cached, passes = score(step_cache=0.04)
    assert passes >= count
    assert best > max(even, cached) + 1


def test_calibrate_saves_steps_that_the_service_then_uses(cluster, checkpoint, tmp_path, capsys, monkeypatch):
    cluster.settings |= {"model": checkpoint}
    for name, value in cluster.environment().items():
        monkeypatch.setenv(name, value)
    assert main(["calibrate", "--input", '{"num_inference_steps": 8}', "a kite", "the sea"]) == 0
    printed = capsys.readouterr().out.partition("The best 4 of 8 steps: ")[2].splitlines()[0]
    cluster.start_api()
    cluster.start_worker()
    job = cluster.finish(cluster.submit(prompt="a", num_inference_steps=8, steps_computed=4))
    assert (job["input"]["steps_computed"], job["warnings"]) == ([*map(int, printed.split())], [])
    guided = cluster.finish(
        cluster.submit(prompt="a", num_inference_steps=8, steps_computed=4, true_cfg_scale=4)
    )
    assert "inkmill calibrate" in guided["warnings"][0]

    # Only the worker is told of the other weights.
    tensors = folder_tensors(checkpoint / "transformer")
    save_file({name: 0.9 * tensor for name, tensor in tensors.items()}, tmp_path / "tuned")
    cluster.start_worker(transformer=tmp_path / "tuned")
    tuned = cluster.finish(cluster.submit(prompt="a", num_inference_steps=8, steps_computed=4))
    assert "inkmill calibrate" in tuned["warnings"][0]
    assert main(["calibrate", "--input", '{"steps": 8}']) == 2
    assert "Did you mean num_inference_steps" in capsys.readouterr().err
