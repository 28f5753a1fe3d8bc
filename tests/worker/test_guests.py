from inkmill.worker.guests import Remainder, costs_ahead


def test_batch_mates_delay_each_other_only_while_both_are_stepping():
    long, short = Remainder(40, 10, True, False, 4), Remainder(2, 2, True, False, 1)
    waiting = Remainder(5, 5, False, False)
    assert costs_ahead([long, short, waiting]) == [2, 8, 42]


def test_an_urgent_job_waits_for_nothing_and_delays_the_rest():
    assert costs_ahead([Remainder(40, 10, True, False, 4), Remainder(7, 7, False, True)]) == [7, 0]


def test_a_job_does_not_wait_for_the_decoding_of_one_that_outlasts_it():
    assert costs_ahead([Remainder(90, 10, True, False, 4), Remainder(2, 2, True, False, 1)]) == [2, 8]
