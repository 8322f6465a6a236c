"""Warnings about a dataset, from what a probe saw. Runs in the trainer."""

from stoker.engine.ledger import Ledger
from stoker.fetch.probe import Findings


def take_in(findings: Findings, ledger: Ledger) -> None:
    ledger.harmless = findings.harmless
    if findings.changing is not None:
        ledger.notice(
            f"Loading samples changes {findings.changing}. Each worker has its own copy, so if "
            "samples depend on it, the data depends on the worker count and on timing. For "
            "repeatable batches, make a sample depend only on its index and on random generators "
            "made in __init__, or use an integer num_workers with the static schedule.",
            once="changing",
        )
    if findings.copied_generator is not None:
        ledger.notice(
            f"Every worker has a copy of {findings.copied_generator} in the same state and nothing "
            "reseeds it, so all workers draw the same numbers, as under torch. Reseed it in "
            "worker_init_fn, or pass schedule='dynamic', which does.",
            once="copied generator",
        )
