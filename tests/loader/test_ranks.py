"""DDP on gloo over loopback, under torchrun and under mp.spawn."""

import json
from collections import Counter

import pytest
from launching import ON_LOOPBACK, free_port, torchrun
from support import run_script

from stoker.system import limits

SIZE, EPOCHS, RANKS = 44, 2, 2
KINDS = ["static", "persistent", "auto", "inline"]

PROGRAM = f"""
    import json, sys
    from pathlib import Path

    import stoker, torch
    import torch.distributed as dist
    from support import Calls, noisy, seed_all
    from torch.utils.data import DistributedSampler

    def train(kind, **options):
        seed_all(rank_seed(options))
        dataset = Calls(noisy, {SIZE})
        sampler = DistributedSampler(dataset)
        loader = kind(dataset, 4, sampler=sampler, **options)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
        optimizer, epochs = torch.optim.SGD(model.parameters(), 0.1), []
        for epoch in range({EPOCHS}):
            sampler.set_epoch(epoch)
            epochs.append([])
            for index, python, numpy, noise in loader:
                optimizer.zero_grad()
                model(noise).square().mean().backward()
                optimizer.step()
                epochs[-1].append([part.tolist() for part in (index, python, numpy, noise)])
        return loader, dict(epochs=epochs, weights=model.module.weight.tolist())

    def rank_seed(options):
        # The static schedule, like torch, needs a seed for each rank. The dynamic one does not.
        return dist.get_rank() if options["num_workers"] == 2 else 0

    def main(rank=None):
        if rank is None:
            dist.init_process_group("gloo")
        else:
            dist.init_process_group("gloo", rank=rank, world_size={RANKS})
        runs = dict(
            stock=train(torch.utils.data.DataLoader, num_workers=2, multiprocessing_context="fork"),
            static=train(stoker.DataLoader, num_workers=2),
            persistent=train(stoker.DataLoader, num_workers=2, persistent_workers=True),
            auto=train(stoker.DataLoader, num_workers="auto"),
            inline=train(stoker.DataLoader, num_workers=0, schedule="dynamic"),
        )
        report = dict((name, run[1]) for name, run in runs.items())
        report["share"] = int(runs["auto"][0].num_workers)
        report["cores"] = runs["auto"][0]._stoker_context.profile.tuner._cores
        Path(f"{{dist.get_rank()}}.json").write_text(json.dumps(report))
        # Workers that are still there, some in mid-epoch, must not hold up the end.
        left.extend([runs, iter(runs["static"][0])])
        dist.barrier()
        dist.destroy_process_group()

    left = []
    if __name__ == "__main__":
        if sys.argv[1] == "torchrun":
            main()
        else:
            torch.multiprocessing.spawn(main, nprocs={RANKS})
"""


@pytest.fixture(scope="module", params=["torchrun", "mp.spawn"])
def ranks(request, tmp_path_factory):
    """What each rank saw. The program must end by itself."""
    folder = tmp_path_factory.mktemp("ranks")
    prefix = torchrun(RANKS) if request.param == "torchrun" else ()
    settings = ON_LOOPBACK | {"MASTER_PORT": str(free_port())}
    run_script(folder, PROGRAM, request.param, prefix=prefix, **settings)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]


@pytest.mark.parametrize("kind", KINDS)
def test_every_sample_once_an_epoch_in_equal_batch_counts(ranks, kind):
    for epoch in range(EPOCHS):
        parts = [rank[kind]["epochs"][epoch] for rank in ranks]
        assert [len(part) for part in parts] == [6] * RANKS
        assert sorted(i for part in parts for batch in part for i in batch[0]) == [*range(SIZE)]
    assert ranks[0][kind]["weights"] == ranks[1][kind]["weights"]


@pytest.mark.parametrize("kind", KINDS)
def test_no_augmentation_comes_twice(ranks, kind):
    batches = [batch for rank in ranks for epoch in rank[kind]["epochs"] for batch in epoch]
    draws = Counter(str(draw) for batch in batches for part in batch[1:] for draw in part)
    assert len(draws) == 3 * SIZE * EPOCHS


def test_static_is_torchs_run_and_dynamic_ignores_the_count(ranks):
    for rank in ranks:
        assert rank["static"] == rank["stock"]
        assert rank["auto"] == rank["inline"]


def test_ranks_share_the_cores(ranks):
    """A rank that may use only a part of the machine counts as bound to cores of its own."""
    allowed = {limits.cores() / RANKS}
    if limits.cores() * RANKS <= limits.cpuset_size(limits.cgroups("cpuset")):
        allowed.add(limits.cores())
    for rank in ranks:
        assert rank["cores"] in allowed
        assert rank["share"] == max(1, round(rank["cores"]))
