"""Takes in the reports of probes and runners, and warns of them. Runs in the trainer."""

from stoker.engine.context import LoaderContext
from stoker.fetch.probe import ProbeReport
from stoker.warn import OWN_FAULT


def _take_in_from_runner(report: ProbeReport, context: LoaderContext) -> None:
    decision = context.profile.decision
    decision.materialised_at.update(report.materialised_at)
    decision.kept = {x.line: x for x in report.kept} or decision.kept
    if report.strategy:
        decision.record(report.strategy, report.verdict)
        if report.strategy == "lazy" and decision.rejects("lazy"):
            decision.kept = {}
    if report.is_fault:
        context.notices.add(
            f"The dataset runs uncompiled, because in its compiled form {report.verdict}. "
            + OWN_FAULT,
            once="compiler",
        )


def take_in(report: ProbeReport, context: LoaderContext) -> None:
    """Store what a loading process has found, and queue a warning if it calls for one."""
    if report.strategy or report.materialised_at or report.kept:
        _take_in_from_runner(report, context)
        return
    context.profile.probed_after = context.metrics.replacements
    if report.changing is not None:
        context.profile.keeps_state = True
        context.notices.add(
            f"Loading samples changes {report.changing}. Each worker has its own copy, so if "
            "samples depend on it, the data depends on the worker count and on timing. For "
            "repeatable batches, make a sample depend only on its index and on random generators "
            "made in __init__.",
            once="changing",
        )
    if report.copied_generator is not None:
        context.notices.add(
            f"Every worker has a copy of {report.copied_generator} in the same state and nothing "
            "reseeds it, so all workers draw the same numbers, as under torch. Reseed it in "
            "worker_init_fn, from get_worker_info().seed, along with any others. Or pass "
            "schedule='dynamic', which seeds them all.",
            once="copied generator",
        )
    if report.stream_digest is not None:
        worker, digest = report.stream_digest
        digests = context.profile.stream_digests
        digests[worker] = digest
        if digests.get(0) == digests.get(1):
            context.notices.add(
                "Workers 0 and 1 began with the same samples, so this IterableDataset most likely "
                "gives every worker the whole stream, and an epoch holds each sample once for each "
                "worker, as under torch. Have its __iter__ take a share by get_worker_info(), or "
                "use num_workers=1.",
                once="same stream",
            )
