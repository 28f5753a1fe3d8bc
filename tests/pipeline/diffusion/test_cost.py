import pytest

from harness.full_size import configuration
from inkmill.pipeline import catalog
from inkmill.pipeline.engine import EngineOptions
from inkmill.pipeline.family import Limits
from inkmill.worker.native.ticket import Ticket


@pytest.mark.parametrize(("side", "measured"), [(64, 0.5), (192, 2.0), (256, 3.7)])
def test_small_pictures_are_priced_in_proportion_to_the_time_that_they_take(side, measured):
    """`measured` is the time of 8 steps and decoding on one core, divided by that at 128x128."""
    model = catalog.open_model("sandbox", None, Limits())
    cost, usual = (
        model.plan(model.parse({"prompt": "", "resolution": 128, "size": f"{n}x{n}"}), []).cost
        for n in (side, 128)
    )
    assert cost / usual == pytest.approx(measured, rel=0.25)


def test_a_written_token_is_priced_at_the_9_ms_that_it_takes_on_an_h100():
    model = catalog.open_model(str(configuration()), None, Limits())
    usual_share = 1 / 4
    cost = model.plan(model.parse({"prompt": "", "output": "text", "max_tokens": 1000}), []).cost
    assert cost == pytest.approx(9 * usual_share, rel=0.1)


def test_a_job_that_has_begun_still_has_its_decoding_to_pay_for():
    model = catalog.open_model("sandbox", None, Limits())
    plan = model.plan(model.parse({"prompt": "", "n": 2}), [])
    engine = model.load(EngineOptions(device="cpu"))
    ticket = Ticket(engine.prepare(plan.input, [], owner="", indexes=[0, 1]))
    ticket.begun = True
    assert 0.95 * plan.cost < ticket.remainder.cost_left < plan.cost
