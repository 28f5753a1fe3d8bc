from itertools import pairwise

from inkmill.infra.queue.job import Priority
from inkmill.pipeline.engine import Task
from inkmill.worker.native.ticket import Ticket
from inkmill.worker.shared.turns import Entry, Interlude, Turns


def job(model, since=0, **ticket):
    return Entry(model, Ticket(Task(), **ticket), since)


def turns():
    """Speech fits beside either picture model, and those do not fit together."""
    return Turns(10, lambda entries: not {"draw", "edit"} <= {entry.model for entry in entries})


def test_the_model_in_place_goes_on_until_another_has_run_out_of_patience():
    running, edit, draw, speech = [job("draw")], job("edit"), job("draw", 5), job("speech", 6)
    assert turns().next_in([edit, draw], running, ["draw"], 9)[0] is draw
    assert turns().next_in([edit, draw], running, ["draw"], 10) == (None, edit)
    assert turns().next_in([edit, draw, speech], running, ["draw"], 10) == (speech, edit)
    assert turns().next_in([edit, draw], [], ["draw"], 10)[0] is edit


def test_priority_holds_across_models_but_never_switches_under_a_job():
    urgent, draw = job("edit", 5, priority=Priority.HIGH), job("draw")
    assert turns().next_in([draw, urgent], [job("draw")], ["draw"], 5) == (None, urgent)
    assert turns().next_in([draw, urgent], [], ["draw"], 99)[0] is urgent


def test_a_low_job_that_has_been_claimed_waits_no_longer_than_any_other():
    low, draw = job("edit", priority=Priority.LOW), job("draw", 5)
    assert turns().next_in([low, draw], [], ["edit"], 9)[0] is draw
    assert turns().next_in([low, draw], [], ["draw"], 10)[0] is low


def test_a_job_that_was_in_a_crash_shares_the_device_with_no_other_model():
    speech = job("speech")
    assert turns().next_in([speech], [job("draw", alone=True)], ["draw", "speech"], 0) == (None, speech)


def test_keys_share_the_steps_equally_however_many_models_each_uses():
    running = [job("a", 0, owner="many"), job("b", 1, owner="many"), job("c", 2, owner="one")]
    owners, dealer, steps = {"a": "many", "b": "many", "c": "one"}, turns(), []
    for _ in range(20):
        steps.append(dealer.next_step(running))
        dealer.charge([owners[steps[-1]]], 1, running)
    assert (steps.count("a"), steps.count("c")) == (10, 10)


def test_keys_get_equal_time_from_models_that_take_turns_however_many_each_uses():
    owners = {"a": "many", "b": "many", "c": "one"}
    waiting = {model: job(model, owner=owner) for model, owner in owners.items()}
    dealer = Turns(10, lambda entries: False)
    ran = ["a"]
    for now in range(300):
        entry, _ = dealer.next_in(list(waiting.values()), [], ran[-1:], now)
        assert now - entry.since <= 10 + 1
        ran.append(entry.model)
        waiting[entry.model] = job(entry.model, now + 1, owner=entry.ticket.owner)
        dealer.charge([entry.ticket.owner], 1, waiting.values())
    assert 145 <= ran.count("c") <= 155
    assert sum(before != after for before, after in pairwise(ran)) < 100


def test_a_key_that_runs_one_job_at_a_time_keeps_its_share_between_them():
    dealer = Turns(10, lambda entries: False)
    ran = []
    own = None
    for now in range(300):
        flood = job("draw", now, owner="flood")
        waiting = [flood, own] if own else [flood]
        entry, _ = dealer.next_in(waiting, [], ["draw"], now)
        ran.append(entry.ticket.owner)
        # The key's next job takes a tenth of a second to come.
        dealer.charge(ran[-1:], 1 if own else 0.1, waiting)
        own = None if entry is own else own or job("edit", now, owner="limited")
    assert ran.count("limited") >= 90


def test_speech_gets_as_long_as_a_pictures_step_and_more_for_a_listener_who_would_run_dry():
    def frames_after_a_step(lead_seconds):
        interlude, frames = Interlude(step_seconds=1), 0
        while interlude.goes_on(lead_seconds):
            interlude.charge(0.25)
            frames += 1
        return frames

    assert frames_after_a_step(lead_seconds=5) == 1 + 4
    assert frames_after_a_step(lead_seconds=1) == 1 + 16
