"""Warnings about a dataset, from what a probe saw. Runs in the trainer."""

from stoker.engine.context import Ledger
from stoker.fetch.probe import Findings


def take_in(findings: Findings, ledger: Ledger) -> None:
    ledger.probed = True
    if findings.changing is not None:
        ledger.keeps_state = True
        ledger.notice(
            f"Loading samples changes {findings.changing}. Each worker has its own copy, so if "
            "samples depend on it, the data depends on the worker count and on timing. For "
            "repeatable batches, make a sample depend only on its index and on random generators "
            "made in __init__.",
            once="changing",
        )
    if findings.copied_generator is not None:
        ledger.notice(
            f"Every worker has a copy of {findings.copied_generator} in the same state and nothing "
            "reseeds it, so all workers draw the same numbers, as under torch. Reseed it in "
            "worker_init_fn, from get_worker_info().seed.",
            once="copied generator",
        )
    if findings.opening is not None:
        worker, digest = findings.opening
        ledger.openings[worker] = digest
        if ledger.openings.get(0) == ledger.openings.get(1):
            ledger.notice(
                "Workers 0 and 1 began with the same samples, so this IterableDataset most likely "
                "gives every worker the whole stream, and an epoch holds each sample once for each "
                "worker, as under torch. Have its __iter__ take a share by get_worker_info(), or "
                "use num_workers=1.",
                once="same stream",
            )
