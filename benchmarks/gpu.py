"""How busy a GPU stays on the `frames` data with a ResNet-sized step, with and without device=."""

import sys

import torch
from measuring import table
from workloads import Frames

import stoker

EPOCHS = 4


def network():
    """ResNet-50's stem and about its 4 GFLOPs an image, as plain convolutions."""
    nn = torch.nn
    layers = [nn.Conv2d(3, 64, 7, 2, 3), nn.MaxPool2d(2)]
    for before, after in (64, 64), (64, 128), (128, 256), (256, 512):
        for at in range(9):
            inputs, stride = (before, 1 + (after > before)) if at == 0 else (after, 1)
            layers += [nn.Conv2d(inputs, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)).cuda()


def busy_share(loader, model):
    """The steps' share of the GPU's time after the first epoch. Copies count as idle."""
    optimizer, spans = torch.optim.SGD(model.parameters(), 0.01), []
    for epoch in range(EPOCHS):
        for images, indices in loader:
            images, labels = images.cuda(non_blocking=True), indices.cuda(non_blocking=True) % 10
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            end.record()
            spans += [(start, end)] * (epoch > 0)
    torch.cuda.synchronize()
    return sum(a.elapsed_time(b) for a, b in spans) / spans[0][0].elapsed_time(spans[-1][1])


def main():
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU and a CUDA build of torch.")
    dataset, model = Frames(), network()
    options = {"batch_size": 64, "shuffle": True, "num_workers": 4, "persistent_workers": True}
    loaders = {
        "torch, pin_memory=True": torch.utils.data.DataLoader(dataset, pin_memory=True, **options),
        'stoker, device="cuda"': stoker.DataLoader(dataset, device="cuda", **options),
    }
    rows = [[name, f"{busy_share(loader, model):.1%}"] for name, loader in loaders.items()]
    print(table(["Loader", "GPU busy"], rows))


if __name__ == "__main__":
    main()
