"""The allocator of device memory, over a device that only counts."""

import itertools
import random
import threading

import pytest

from outboard_kernels.cuda.allocator import Allocator

GB = 1 << 30


class Card:
    def __init__(self, capacity):
        self.sizes = {}
        self.freed_on = set()
        self._capacity = capacity
        self._addresses = itertools.count(1)

    def malloc(self, nbytes):
        if sum(self.sizes.values()) + nbytes > self._capacity:
            raise MemoryError("the card is full")
        self.sizes[address := next(self._addresses)] = nbytes
        return address

    def free(self, address):
        self.freed_on.add(threading.current_thread())
        del self.sizes[address]


@pytest.fixture
def card():
    return Card(40 * GB)


@pytest.fixture
def allocator(card):
    return Allocator(card.malloc, card.free)


@pytest.mark.parametrize("nbytes", [100, 2 << 20, GB])
def test_a_small_blob_does_not_pin_a_large_block_that_was_freed(card, allocator, nbytes):
    allocator.allocate(30 * GB)
    blob = allocator.allocate(nbytes)
    allocator.trim()
    assert card.sizes == {blob.ptr: max(nbytes, 512)}
    assert allocator.held_bytes == max(nbytes, 512)


def test_blocks_of_ever_new_sizes_do_not_pile_up(card, allocator):
    for length in range(1, 400):
        block = allocator.allocate(length << 20)
        assert sum(card.sizes.values()) == allocator.held_bytes < GB
    assert card.sizes[block.ptr] == 400 << 20  # whole pages


def test_requests_get_the_same_addresses_in_whatever_order_blocks_were_freed(allocator):
    rng, rounds = random.Random(0), set()
    for _ in range(5):
        blocks = [allocator.allocate(1000 << number % 3) for number in range(30)]
        rounds.add(tuple(block.ptr for block in blocks))
        rng.shuffle(blocks)
        blocks.clear()
    assert len(rounds) == 1


def test_a_request_that_repeats_gets_the_same_address(allocator):
    assert len({allocator.allocate(1000).ptr for _ in range(5)}) == 1
    assert len({block.ptr for block in [allocator.allocate(0) for _ in range(5)]}) == 5


@pytest.mark.parametrize("limit", [None, 35 * GB])
def test_spare_blocks_make_way_but_used_ones_do_not(card, allocator, limit):
    allocator.limit = limit or allocator.limit
    allocator.allocate(30 * GB)
    kept = allocator.allocate(20 * GB)
    with pytest.raises(MemoryError):
        allocator.allocate(16 * GB if limit else 21 * GB)
    assert card.sizes == {kept.ptr: 20 * GB}


def test_a_block_that_another_thread_drops_is_not_freed_there(card, allocator):
    blocks = [allocator.allocate(GB)]
    (thread := threading.Thread(target=blocks.clear)).start()
    thread.join()
    allocator.trim()
    assert (card.sizes, card.freed_on) == ({}, {threading.current_thread()})
