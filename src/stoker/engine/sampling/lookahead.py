"""Reading the sampler ahead of the loop, apart from the trainer's draws. Runs in the trainer."""

import contextlib
from collections.abc import Iterator

from stoker.engine.sampling.index_queue import LOOKAHEAD, IndexQueue
from stoker.fetch.seeding import may_borrow_generators, seed_globals
from stoker.introspect.generators import GLOBALS, Preserved, restore_all, states_of
from stoker.plan import keys

_SAMPLER_PIECE = -2


def read_in_blocks(order: IndexQueue, base_seed: int) -> None:
    """Make the trainer's random stream independent of how far the workers run ahead.

    The first batches come under the trainer's own states, so a sampler that shuffles at its start
    gives torch's order. The later ones come under states of their own.
    """

    @contextlib.contextmanager
    def isolation(number: int) -> Iterator[None]:
        if not order.draws_at_random or not may_borrow_generators():
            yield
            return
        with Preserved(GLOBALS.values()):
            seed_globals(keys.piece_name(base_seed, number, _SAMPLER_PIECE, None))
            yield

    order.fill(max(1, LOOKAHEAD - order.read))
    order.isolation, order.reads_ahead = isolation, True


def continue_isolated(order: IndexQueue) -> None:
    """Make a replayed sampler continue under private copies of the present random states."""
    states = states_of(GLOBALS)

    @contextlib.contextmanager
    def isolation(_number: int) -> Iterator[None]:
        if not order.draws_at_random or not may_borrow_generators():
            yield
            return
        with Preserved(GLOBALS.values()):
            restore_all(GLOBALS, states)
            yield
            states.update(states_of(GLOBALS))

    order.isolation = isolation
