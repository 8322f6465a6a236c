"""Active learning: labels live in SQLite, and persistent workers see the new ones each epoch."""

import sqlite3

import torch
from sklearn.datasets import load_digits

from stoker import DataLoader


class Labelled(torch.utils.data.Dataset):
    def __init__(self, images, database):
        self.images, self.database, self.rows = images, database, []

    def pull_labels(self):
        self.rows = self.database.execute("select image, label from labels").fetchall()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        image, label = self.rows[index]
        return self.images[image] + 0.05 * torch.randn(64), label


def main():
    torch.manual_seed(0)
    digits = load_digits()
    images, truth = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
    database = sqlite3.connect(":memory:")
    database.execute("create table labels (image integer primary key, label integer)")

    def ask_for_labels(chosen):  # the data set's own labels serve as the answers
        rows = [(image, int(truth[image])) for image in chosen]
        database.executemany("insert into labels values (?, ?)", rows)

    ask_for_labels(range(30))
    dataset = Labelled(images, database)
    dataset.pull_labels()
    model = torch.nn.Linear(64, 10)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)

    # Workers do not need the connection, which could not be sent to them under spawn.
    options = {"num_workers": 2, "persistent_workers": True, "exclude": ["database"]}
    with DataLoader(dataset, batch_size=8, shuffle=True, **options) as loader:
        for epoch in range(8):
            dataset.pull_labels()
            seen = 0
            for inputs, labels in loader:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(inputs), labels).backward()
                optimizer.step()
                seen += len(labels)
            confidence, guesses = model(images).detach().softmax(1).max(1)
            print(f"epoch {epoch}: {seen} labels, accuracy {(guesses == truth).float().mean():.0%}")
            confidence[[image for image, _ in dataset.rows]] = 1
            ask_for_labels(confidence.argsort()[:30].tolist())
    database.close()


if __name__ == "__main__":
    main()
