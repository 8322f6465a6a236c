"""Resuming from a saved state. Runs in the trainer."""

import dataclasses
from typing import Any

from torch.utils.data import DataLoader

from stoker import ranks, torch_internals
from stoker.engine.sampling import redivision
from stoker.engine.sampling.epoch import EpochRun, fit_of
from stoker.engine.sampling.index_queue import IndexQueue, witness
from stoker.engine.sampling.lookahead import continue_isolated, read_in_blocks
from stoker.engine.sampling.sampler import LoaderSampler
from stoker.engine.sampling.seed_source import seeded_alike
from stoker.fetch import hugging_face
from stoker.fetch.cursors import is_stateful
from stoker.fetch.witness import is_whole
from stoker.introspect.fingerprints import generator_digest
from stoker.introspect.generators import Preserved, restore_all, states_of
from stoker.plan import keys, plain
from stoker.plan.state import Cursor, Misfit, State, misfit
from stoker.warn import StokerWarning, warn_user

_REMEDY = "give it a seed of its own, or state_dict and load_state_dict methods"
REPLAY_MISMATCH = (
    "The loaded state does not fit: the IterableDataset gave other batches this time "
    f"({_REMEDY}). The epoch starts afresh."
)


def resume(
    loader: DataLoader[Any], state: State, streams: int, may_be_empty: bool
) -> EpochRun | None:
    """Return the rest of the saved epoch. If that is empty, return None unless `may_be_empty`."""
    fit = fit_of(loader, streams)
    state = redivision.adapted(loader, state, fit)
    if reason := misfit(state.fit, fit):
        raise Misfit(reason)
    sampling = LoaderSampler(loader)
    before = sampling.tree.values()
    order = _replay(loader, sampling, state)
    if not order.has_more() and not may_be_empty:
        sampling.tree.move_past_epoch(state.history, before, _is_foreign(state))
        return None
    run = EpochRun(sampling, dataclasses.replace(state.epoch_start), order, streams)
    run.resumed, run.next_stream = True, state.next_stream
    run.donor = state.donor and plain.loads(state.donor)
    # Workers may divide shuffled shards, so one that has no seeds must shuffle as the others do.
    seeds = next((cursor.seeds for cursor in state.streams if cursor.seeds), None)
    run.streams = [cursor._replace(seeds=cursor.seeds or seeds) for cursor in state.streams]
    run.earlier = list(state.earlier)
    if streams:
        run.first_position = state.stream_batches or sum(x.since for x in state.streams)
    else:
        run.first_position = order.shortfall + state.delivered + len(state.also_delivered)
    run.unchecked = {worker for worker, x in enumerate(state.streams) if x.is_replayed}
    # A stream that is replayed needs its old seed. Other workers must not repeat their first draws.
    if state.earlier:
        # Several ranks may have loaded this state, and must not all draw alike.
        purpose = f"division {len(state.earlier)} rank {ranks.rank_and_world()[0]}"
        run.worker_seed = keys.derived_seed(state.epoch_start.base_seed, purpose, state.delivered)
    elif state.delivered or (
        streams and all(x.state or (x.ended and not x.is_replayed) for x in state.streams)
    ):
        place = state.delivered or keys.owned_key(_spelled(state.streams), b"")
        run.worker_seed = keys.derived_seed(state.epoch_start.base_seed, "resumed", place)
    return run


def _spelled(streams: list[Cursor]) -> bytes:
    """Return the text that seeds resumed workers. Saved states rely on its exact form."""
    form = "Cursor(state={!r}, since={!r}, ended={!r}, random={!r})"
    return f"[{', '.join(form.format(*cursor[:4]) for cursor in streams)}]".encode()


def stream_notice(loader: DataLoader[Any], state: State) -> str | None:
    """Return a warning about how the state's streams are resumed, if one is due."""
    replayed = [cursor for cursor in state.streams if cursor.is_replayed]
    is_lossy = bool(state.streams) and hugging_face.may_lose_samples(loader.dataset)
    if is_lossy and any(cursor.state for cursor in state.streams):
        return (
            "An earlier stoker saved this state from the Hugging Face stream's own, which may "
            "leave samples out of this epoch, such as those of a shuffle buffer."
        )
    if not replayed:
        return None
    count = sum(cursor.since for cursor in replayed)
    text = f"To resume, {count} batches of the IterableDataset are read again and thrown away. "
    if is_lossy:
        text += "The Hugging Face stream's own state is not used, since it may lose samples."
    else:
        text += "Give it state_dict and load_state_dict methods to go on at once."
    if not all(is_whole(cursor.witness) for cursor in replayed):
        text += (
            " They cannot be compared in full with the delivered ones, so samples are lost unless "
            "the stream repeats its order."
        )
    return text


def finish(loader: DataLoader[Any], state: State) -> None:
    """Leave the sampler and its generators as the saved epoch did at its end, or raise `Misfit`."""
    fit = fit_of(loader, len(state.streams))
    state = redivision.adapted(loader, state, fit)
    sampling = LoaderSampler(loader)
    tree, foreign = sampling.tree, _is_foreign(state)
    remembers = sampling.owned or is_stateful(sampling.stateful) or tree.has_moved(state.history)
    if not (remembers or sampling.dated is not None or tree.is_custom):
        return
    before = tree.values()
    reason = misfit(state.fit, fit)
    try:
        if reason:
            raise Misfit(reason)
        _replay(loader, sampling, state)
    except Misfit:
        # Another loader's or rank's state matters only to a sampler that keeps state.
        if not state.streams and (remembers or not (reason or foreign)):
            raise
        tree.note_opening()
    tree.move_past_epoch(state.history, before, foreign)


def _is_foreign(state: State) -> bool:
    return state.rank != ranks.rank_and_world()[0]


def _replay(loader: DataLoader[Any], sampling: LoaderSampler, state: State) -> IndexQueue:
    """Run the sampler from where the saved epoch began, and put the trainer's generators back."""
    tree, foreign = sampling.tree, _is_foreign(state)
    start = state.sampler
    if foreign or not _takes_state(sampling, start):
        start = Cursor(None, state.delivered)
    own, own_values = states_of(sampling.owned), tree.values()
    try:
        with Preserved(sampling.globals.values()):
            # `set_epoch` may draw, so the generators come after it.
            sampling.set_epoch(state.epoch_start.sampler_epoch)
            tree.rewind(state.history, foreign, state.complete)
            _restore(sampling.generators, plain.loads(state.epoch_start.random))
            rest = redivision.Remainder(loader, state.earlier) if state.earlier else None
            order = _catch_up(sampling, state, start, rest)
        begun = state.complete or state.delivered > 0
        lost = None if start.state else tree.unrestored(state.history, foreign, begun)
        if foreign:
            # Base seeds go on from the saved rank's generator only if this rank's has its seed.
            generator = sampling.owned.get("generator")
            if generator is not None and seeded_alike(generator, own["generator"]):
                del own["generator"]
                _pass_other_draws(sampling, state)
            restore_all(sampling.owned, own)
            if lost:
                # If only some ranks started afresh, the others would run out first and all hang.
                text = f"The loaded state is rank {state.rank}'s, and cannot restore {lost} here"
                warn_user(f"{text}, so the order may differ. Save each rank's own.", StokerWarning)
            return order
        batched = torch_internals.is_batched(loader)
        if start.since and state.witness not in (None, witness(order.last_indices, batched)):
            raise Misfit(f"the sampler gave another order this time ({_REMEDY})")
        if lost:
            raise Misfit(
                f"{lost} had changed in earlier epochs, and may give another order this time "
                "(give the sampler state_dict and load_state_dict methods)"
            )
    except Misfit:
        tree.assign(own_values)
        restore_all(sampling.owned, own)
        raise
    _pass_other_draws(sampling, state)
    return order


def _restore(generators: dict[str, Any], states: dict[str, Any]) -> None:
    try:
        restore_all(generators, states)
    except (RuntimeError, TypeError, ValueError) as error:
        raise Misfit(f"a generator was of another kind, or on another device ({error})") from None


def _pass_other_draws(sampling: LoaderSampler, state: State) -> None:
    """Move the loader's `generator` past what others drew from it, such as a validation loader."""
    saved = plain.loads(state.generator) if state.generator else {}
    _restore(sampling.owned, saved)


def _takes_state(sampling: LoaderSampler, start: Cursor) -> bool:
    held = plain.loads(start.state) if start.state else {}
    return "source" not in held or is_stateful(sampling.stateful)


def _catch_up(
    sampling: LoaderSampler, state: State, start: Cursor, rest: redivision.Remainder | None
) -> IndexQueue:
    def digests() -> list[int]:
        return [generator_digest(generator) for generator in sampling.generators.values()]

    if foreign := _is_foreign(state):
        with Preserved(sampling.generators.values()):
            if state.epoch_start.draws_seed:
                sampling.draw_seed()
            after_seed_alone = digests()
    order, _ = sampling.open(state.epoch_start, start, state.delivered - start.since, rest)
    if state.epoch_start.in_blocks:
        read_in_blocks(order, state.epoch_start.base_seed)
    order.catch_up(state.delivered, state.also_delivered, start)
    sampling.tree.note_progress()
    order.has_more()
    if foreign and digests() != after_seed_alone:
        raise Misfit(f"it is rank {state.rank}'s, and its order came from that rank's generators")
    if not state.epoch_start.in_blocks:
        continue_isolated(order)
    return order
