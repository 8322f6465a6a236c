"""A training run that can be killed at any moment, and still ends in the same weights.

python examples/resumable.py FOLDER
torchrun --nproc-per-node 2 examples/resumable.py FOLDER
"""

import os
import random
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import stoker

EPOCHS = 3


class Points(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        point = torch.tensor([index / 64, index % 5]) + 0.1 * torch.randn(2)
        return point, index % 2


def random_states():
    states = {"python": random.getstate(), "numpy": np.random.get_state()}
    cuda = torch.cuda.get_rng_state() if torch.cuda.is_available() else None
    return states | {"torch": torch.get_rng_state(), "cuda": cuda}


def set_random_states(states):
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if states["cuda"] is not None:
        torch.cuda.set_rng_state(states["cuda"])


def save(path, shared, loader):
    """Save all ranks' states in one file, atomically, so that a kill cannot leave them unequal."""
    ranks = [{"loader": loader.state_dict(), "random": random_states()}]
    if dist.is_initialized():
        own, ranks = ranks[0], [None] * dist.get_world_size()
        dist.all_gather_object(ranks, own)
    if not dist.is_initialized() or dist.get_rank() == 0:
        checkpoint = {name: part.state_dict() for name, part in shared.items()}
        torch.save(checkpoint | {"ranks": ranks}, draft := path.with_suffix(".draft"))
        draft.replace(path)


@torch.no_grad()
def accuracy(model, loader):
    model.eval()
    hits = sum((model(points).argmax(1) == labels).sum().item() for points, labels in loader)
    model.train()
    return hits / len(loader.dataset)


def train(path, after_save=lambda: None):
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(rank)
    dataset = Points()
    sampler = torch.utils.data.DistributedSampler(dataset, world, rank)
    loader = stoker.DataLoader(dataset, 16 // world, sampler=sampler, num_workers="auto")
    validation = stoker.DataLoader(Points(), 32, num_workers="auto")
    model = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 2))
    trained = nn.parallel.DistributedDataParallel(model) if world > 1 else model
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(loader))
    shared = {"model": model, "optimizer": optimizer, "schedule": schedule}
    if path.exists():
        checkpoint = torch.load(path, weights_only=False)  # for NumPy's state, in our own file
        for name, part in shared.items():
            part.load_state_dict(checkpoint[name])
        is_new_rank = rank >= len(checkpoint["ranks"])  # the job has come back on more ranks
        own = checkpoint["ranks"][0 if is_new_rank else rank]
        loader.load_state_dict(own["loader"])
        if not is_new_rank:
            set_random_states(own["random"])
    for epoch in loader.epochs(EPOCHS):
        for step, (points, labels) in loader.enumerate():
            optimizer.zero_grad()
            nn.functional.cross_entropy(trained(points), labels).backward()
            optimizer.step()
            schedule.step()
            if step + 1 < len(loader):  # an epoch's last step is saved below
                save(path, shared, loader)
                after_save()
        # A resumed run does not return to a finished epoch, so validate before saving.
        print(f"Epoch {epoch}: accuracy {accuracy(model, validation):.2f}", file=sys.stderr)
        save(path, shared, loader)
        after_save()
    return model


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    weights = train(folder / "checkpoint.pt").parameters()
    print(f"The weights add up to {sum(x.sum().item() for x in weights):.6f}")
