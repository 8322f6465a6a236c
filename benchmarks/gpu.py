"""Check stoker on a GPU, then train a ResNet-50 on JPEG files under torch's loader and stoker's.

It needs stoker's dependencies and Pillow, but no network, no data and no installed stoker. Each
step runs in a process of its own with a deadline, so the whole ends within --seconds. The exit
status is 1 if a check or a measurement has failed.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

STARTED = time.monotonic()  # before torch, whose import from a cold disk can take a minute
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

import gpu_checks  # noqa: E402
import torch  # noqa: E402
from measuring import apart, number, table  # noqa: E402
from PIL import Image  # noqa: E402
from resnet import resnet50  # noqa: E402
from workloads import Numbered, augment, encode, noise  # noqa: E402

import stoker  # noqa: E402
from stoker.kernels import pixels  # noqa: E402

CLASSES = 1000
CHECK_SECONDS = 60
SPARE_SECONDS = 10
"""The time reserved for printing the results and removing the files."""


class Files(Numbered):
    """A random crop, a flip and a normalisation of each file, as in ImageNet training."""

    def __init__(self, folder, side):
        self.paths, self.side = sorted(map(str, Path(folder).glob("*.jpg"))), side
        super().__init__(len(self.paths))

    def read(self, index):
        return [augment(self.paths[index], self.side)]


def write_files(folder, count, deadline):
    """Write up to `count` different JPEG files, of about ImageNet's size in pixels and bytes."""
    picture = Image.fromarray(noise(400, 400, 3)).resize((2000, 2000), Image.BICUBIC)

    def write(index):
        if time.monotonic() < deadline:
            top, left = divmod(index * 37 % 1500**2, 1500)
            crop = picture.crop((left, top, left + 500, top + 375))
            Path(folder, f"{index}.jpg").write_bytes(encode(crop))

    with ThreadPoolExecutor() as threads:
        list(threads.map(write, range(count)))


def describe(device):
    if device.type != "cpu":
        torch.zeros(1, device=device)  # raises with torch's own reason if there is none
    return torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)


def run_check(check, device, files):
    """Return whether the check passed. A failure prints its traceback."""
    try:
        check(device, files)
    except Exception:
        traceback.print_exc()
        return False
    return True


def run_checks(device, files, deadline):
    """Print each check's outcome as it comes, and return whether none has failed."""
    outcomes = []
    for check in gpu_checks.ANY_DEVICE + gpu_checks.CUDA_ONLY:
        seconds = min(CHECK_SECONDS, deadline - time.monotonic())
        if check in gpu_checks.CUDA_ONLY and device.type != "cuda":
            outcome = "needs CUDA"
        elif seconds <= 0:
            outcome = "NO TIME"
        else:
            outcome = "ok" if apart(run_check, check, device, files, seconds=seconds) else "FAILED"
        print(f"{outcome:>10}  {check.__name__.replace('_', ' ')}", flush=True)
        outcomes.append(outcome)
    return set(outcomes) <= {"ok", "needs CUDA"}


def training_step(device, width):
    """Return a function that trains on a batch, in bfloat16 on a GPU that has it."""
    torch.backends.cudnn.benchmark = True
    model = resnet50(CLASSES, width).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    is_mixed = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)

    def step(images, indices):
        images = images.to(device, non_blocking=True).contiguous(memory_format=torch.channels_last)
        labels = indices.to(device, non_blocking=True) % CLASSES
        with torch.autocast(device.type, torch.bfloat16, enabled=is_mixed):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    return step


def train(make_loader, files, options, deadline):
    """Return each epoch's images and seconds. The deadline may cut the last epoch short."""
    device, size = options.device, options.batch_size
    if device.type == "cpu":
        torch.set_num_threads(1)  # more threads would spin, and take the workers' cores
    step = training_step(device, options.width)
    ready = (
        torch.randn(size, 3, files.side, files.side, device=device),
        torch.arange(size, device=device),
    )
    for _ in range(3):  # cuDNN picks its kernels
        step(*ready).item()
    loader, epochs = make_loader(ready), []
    while len(epochs) < options.epochs and time.monotonic() < deadline:
        started, images = time.monotonic(), 0
        for batch in loader:
            loss, images = step(*batch), images + size
            if time.monotonic() > deadline:
                break
        loss.item()  # waits for the device
        epochs.append((images, time.monotonic() - started))
    return epochs


def loaders(files, options):
    """Return a function for each row of the table, which makes that row's loader."""
    device, workers = options.device, options.workers
    common = {"batch_size": options.batch_size, "shuffle": True, "drop_last": True}
    fixed = common | {"num_workers": workers, "persistent_workers": workers > 0}
    return {
        "None: one batch that stays on the device": lambda ready: (
            [ready] * (len(files) // options.batch_size)
        ),
        f"torch, {workers} workers, pin_memory": lambda _: torch.utils.data.DataLoader(
            files, pin_memory=True, **fixed
        ),
        f"stoker, {workers} workers, device=": lambda _: stoker.DataLoader(
            files, device=device, **fixed
        ),
        'stoker, "auto", device=': lambda _: stoker.DataLoader(
            files, device=device, num_workers="auto", **common
        ),
    }


def rate(epochs):
    return sum(x[0] for x in epochs) / sum(x[1] for x in epochs) if epochs else None


def run_training(files, options, deadline):
    """Print the table of speeds, and return whether each loader has given a figure."""
    makers, results = loaders(files, options), {}
    for name, make in makers.items():
        seconds = max(0, deadline - time.monotonic()) / (len(makers) - len(results))
        stop_at = time.monotonic() + 0.8 * seconds  # so that it reports before it is killed
        results[name] = apart(train, make, files, options, stop_at, seconds=seconds) or []
    best, rows = rate(next(iter(results.values()))), []
    for name, epochs in results.items():
        first, later = rate(epochs[:1]), rate(epochs[1:])
        share = f"{later / best:.0%}" if later and best else "-"
        rows.append([name, number(first) if first else "failed", later and number(later), share])
    header = ["Loader", "Images a second, first epoch", "Later epochs", "Of the step's own speed"]
    print("\n" + table(header, [[cell or "-" for cell in row] for row in rows]))
    return all(results.values())


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda", help="cpu runs it small")
    parser.add_argument("--seconds", type=int, default=470, help="the limit for the whole run")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parser.add_argument("--workers", type=int, default=min(cores, 16))
    sizes = {
        "files": (12_800, 32, "how many JPEG files to write"),
        "batch_size": (128, 8, "images in a step"),
        "side": (224, 64, "of a crop, in pixels"),
        "width": (64, 4, "of the network's first layer"),
        "epochs": (5, 2, "at most, for each loader"),
    }
    for name, (full, small, text) in sizes.items():
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, type=int, help=f"{text}: {full}, or {small} on the CPU")
    options = parser.parse_args()
    for name, (full, small, _) in sizes.items():
        if getattr(options, name) is None:
            setattr(options, name, small if options.device.type == "cpu" else full)
    return options


def main():
    options = parse()
    # The last resort, should a process be stuck in the driver where no signal ends it.
    signal.alarm(max(1, int(STARTED + options.seconds - time.monotonic())))

    def after(share):
        """Return the moment when that share of the time left has passed."""
        now = time.monotonic()
        return now + share * max(0, STARTED + options.seconds - SPARE_SECONDS - now)

    # This process never touches the device or runs a torch operation, so that it can fork.
    if (name := apart(describe, options.device, seconds=after(0.25) - time.monotonic())) is None:
        sys.exit(f"torch cannot use {options.device} here. --device cpu runs without a GPU.")
    print(f"{name}, torch {torch.__version__}, Python {sys.version.split()[0]}")
    if not pixels.VERSION:
        print("The C extension is not built, so images load slower. `pip install -e .` builds it.")
    with tempfile.TemporaryDirectory() as folder:
        write_files(folder, options.files, after(0.1))
        files = Files(folder, options.side)
        if len(files) < options.batch_size:
            sys.exit(f"Only {len(files)} files were written, which is less than a batch.")
        print(f"{len(files):,} JPEG files, in batches of {options.batch_size}\n")
        has_passed = run_checks(options.device, files, after(0.5))
        has_passed &= run_training(files, options, after(1))
    print(f"{'Passed' if has_passed else 'FAILED'} in {time.monotonic() - STARTED:.0f} s")
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
