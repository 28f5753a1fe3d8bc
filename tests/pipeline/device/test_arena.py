import re
from pathlib import Path

import pytest
import torch

from inkmill.pipeline.device.arena import Arena, lodged

SIZE = 2**18  # of a weight, in bytes


def weight(seed):
    return torch.randn(SIZE // 4, generator=torch.Generator().manual_seed(seed))


def resident_bytes():
    return 1024 * int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def load(arena, name, *weights):
    with arena.adding(name):
        return [lodged(each) for each in weights]


def test_equal_weights_are_held_once_and_one_changed_bit_tells_them_apart():
    arena = Arena(torch.device("cpu"), 2 * SIZE / 2**30)
    changed = weight(0)
    changed.view(torch.uint8)[1] ^= 1
    (first,) = load(arena, "a", weight(0))
    load(arena, "crowd", weight(1), weight(2))
    same, other = load(arena, "b", weight(0), changed)
    assert same.data_ptr() == first.data_ptr() != other.data_ptr()
    assert torch.equal(same, weight(0))
    assert torch.equal(other, changed)
    assert arena.weight_bytes(["a", "b"]) == 2 * SIZE


def test_a_thousand_switches_keep_the_weights_and_leave_memory_flat():
    arena = Arena(torch.device("cpu"), SIZE / 2**30)
    wanted = {name: weight(seed) for seed, name in enumerate("abc")}
    held = {name: load(arena, name, wanted[name])[0] for name in wanted}
    for switch in range(1010):
        if switch == 10:
            before = resident_bytes()
        name = "abc"[switch % 3]
        assert not held[name].numpy().any()
        assert arena.bring(name, [], 0) == SIZE
        assert torch.equal(held[name], wanted[name])
    assert resident_bytes() - before < 2**23


def test_a_fetch_takes_only_the_room_that_a_running_model_leaves():
    arena = Arena(torch.device("cpu"), 1.5 * SIZE / 2**30)
    for seed, name in enumerate("abc"):
        load(arena, name, weight(seed))
    assert arena.fetch("a", ["c"], 0) == SIZE // 2
    assert arena.missing_bytes("c") == 0
    assert arena.bring("a", [], 0) == SIZE // 2


def test_a_model_that_fails_to_load_leaves_nothing():
    arena = Arena(torch.device("cpu"), 2 * SIZE / 2**30)
    load(arena, "a", weight(0))
    with pytest.raises(ZeroDivisionError), arena.adding("broken"):
        lodged(weight(1)).numel() / 0
    (again,) = load(arena, "b", weight(1))
    assert torch.equal(again, weight(1))
    assert arena.missing_bytes("a") == 0
