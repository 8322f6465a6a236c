"""Two ways to get batches onto the GPU: copy each during the previous step, or keep them there."""

import torch
from sklearn.datasets import load_digits

import stoker

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def augment(batch):
    """Convert the bytes to noisy floats on the device, so that only bytes are transferred."""
    pixels, labels = batch
    return pixels / 16 + 0.05 * torch.randn(pixels.shape, device=pixels.device), labels


def train(name, loader, epochs=10):
    model = torch.nn.Linear(64, 10).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(epochs):
        for inputs, labels in loader:
            loss = torch.nn.functional.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    print(f"{name}: {epochs} epochs on {inputs.device}, last loss {loss.item():.2f}")


def main():
    digits = load_digits()
    dataset = list(zip(digits.data.astype("uint8"), digits.target, strict=True))
    options = {"batch_size": 128, "shuffle": True, "device_transform": augment}
    train("copied", stoker.DataLoader(dataset, num_workers=2, device=DEVICE, **options))
    train("resident", stoker.DataLoader(stoker.resident(dataset, DEVICE), **options))


if __name__ == "__main__":
    main()
