"""Samples a second, CPU time and memory of stoker and its peers, each at its best setting."""

import argparse
import statistics
import tempfile
import time

import workloads
from limits import MIN_WORK, bare
from loaders import LIBRARIES, settings
from measuring import apart, cpu_seconds, family, memory, number, spread, table
from workloads import WORKLOADS

from stoker.system import limits

TRIAL_SECONDS = 0.4
TRIAL_LIMIT = 10  # torchdata.nodes' processes hang now and then
SPAWN_SECONDS = 20
CLOSE = 0.8  # a runner-up this close may be the better one, so it is measured too
RUN_LIMIT = 40
MIN_SECONDS = 1.0
WAVES_SECONDS = 5.0  # hundreds of threads deliver whole epochs at once
TRIAL_BATCHES = 64


def start(name, library, setting):
    workload = WORKLOADS[name]
    dataset, (kind, count) = workload.dataset(), setting
    epoch = LIBRARIES[library][kind](dataset, workload, count)
    consume = workload.consumer()

    def indices():
        for batch in epoch():
            fields = list(batch.values()) if isinstance(batch, dict) else batch
            consume(fields)
            yield fields[-1].tolist()

    return indices, len(dataset)


def trial(name, library, setting):
    """Return the rate of a short run, which is used to pick the setting."""
    indices, _ = start(name, library, setting)
    stream = (batch for _ in iter(int, 1) for batch in indices())
    for _ in range(2 if setting[1] <= 8 else 1):  # the first pass warms up
        started, count = time.perf_counter(), 0
        while count < 2 * setting[1] or time.perf_counter() - started < TRIAL_SECONDS:
            count += 1
            next(stream)
            if count >= TRIAL_BATCHES and setting[1] > 8:
                break
    return count / (time.perf_counter() - started)


def measure(name, library, setting):
    """Return (samples per second, CPU seconds per epoch, peak PSS), after one warm-up epoch."""
    indices, size = start(name, library, setting)
    warm, peak = indices(), 0
    for count, _ in enumerate(warm, 1):
        if count & (count - 1) == 0 and count > 2:  # counting pages would slow a timed epoch
            peak = max(peak, memory(family()))
    # Many workers with an endless sampler have got whole epochs ahead during those pauses.
    has_waves = max(WORKLOADS[name].counts) > 8
    for _ in range(8 * has_waves):
        list(indices())
    seconds, cpu, epochs = 0.0, cpu_seconds(), 0
    while seconds < (WAVES_SECONDS if has_waves else MIN_SECONDS):
        started = time.perf_counter()
        seen = list(indices())
        seconds, epochs = seconds + time.perf_counter() - started, epochs + 1
        checking = time.thread_time()
        assert sorted(i for batch in seen for i in batch) == list(range(size)), "lost or repeated"
        cpu += time.thread_time() - checking
    return epochs * size / seconds, (cpu_seconds() - cpu) / epochs, peak


def ranked(name, library):
    """Return the settings worth measuring, and the other settings from the best down."""
    choices = settings(library, WORKLOADS[name], round(limits.cores()))
    if len(choices) == 1:
        return choices, []
    limit = TRIAL_LIMIT + SPAWN_SECONDS * (library == "Grain")
    rates = {x: apart(trial, name, library, x, seconds=limit) or 0 for x in choices}
    choices.sort(key=rates.get, reverse=True)
    close = 2 if rates[choices[1]] > CLOSE * rates[choices[0]] else 1
    # A trial is too short to show what more threads than it has batches can do.
    finalists = [
        x for x in choices if x in choices[:close] or (x[0] == "threads" and x[1] > TRIAL_BATCHES)
    ]
    return finalists, [x for x in choices if x not in finalists]


def first_round(name, library, finalists, others):
    """Return one run for each setting. A setting that hangs or fails yields to the next best."""
    runs = {}
    for setting in [*finalists, *others]:
        if runs and setting not in finalists:
            break
        if run := apart(measure, name, library, setting, seconds=RUN_LIMIT):
            runs[setting] = [run]
    return runs or {finalists[0]: []}


def median_rate(runs):
    return statistics.median([run[0] for run in runs] or [0])


def compare(name, rounds):
    """Return each library's best setting and its runs, and the runs of the bare loops."""
    choices = {library: ranked(name, library) for library in LIBRARIES}
    runs = {library: first_round(name, library, *choices[library]) for library in LIBRARIES}
    limits = {extra: [] for extra in (None, MIN_WORK[name])} if name in MIN_WORK else {}
    for done in range(rounds):
        for extra, found in limits.items():
            found += filter(None, [apart(bare, name, extra)])
        for library, tried in runs.items() if done else ():
            for setting, found in tried.items():
                found += filter(None, [apart(measure, name, library, setting, seconds=RUN_LIMIT)])
    best = {lib: max(tried, key=lambda x: median_rate(tried[x])) for lib, tried in runs.items()}
    return best, {library: runs[library][setting] for library, setting in best.items()}, limits


def rows_for(name, best, runs):
    medians = {
        lib: [statistics.median(x) for x in zip(*one, strict=True)]
        for lib, one in runs.items()
        if one
    }
    peer = max(rate for library, (rate, _, _) in medians.items() if "stoker" not in library)
    for library, (kind, count) in best.items():
        rate, cpu, peak = medians.get(library, (0, 0, 0))
        rates = spread([run[0] for run in runs[library]])
        setting = f"{count} {kind}".strip()
        yield [name, library, setting, rates, f"{rate / peer:.2f}", number(cpu), number(peak / 1e6)]


def summary_for(name, runs):
    """Return a workload's row of median rates, with the best of them in bold."""
    rates = [median_rate(one) for one in runs.values()]
    return [f"`{name}`", *(f"**{number(x)}**" if x == max(rates) else number(x) for x in rates)]


def draw(results, path):
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    rows = -(-len(results) // 3)
    figure, axes = pyplot.subplots(rows, 3, figsize=(11, 2.1 * rows), sharey=True, squeeze=False)
    for plot in axes.flat[len(results) :]:
        plot.set_visible(False)
    for plot, (name, runs) in zip(axes.flat, results.items(), strict=False):
        for place, (library, measured) in enumerate(runs.items()):
            rates = [run[0] / 1000 for run in measured] or [0]
            middle, colour = (
                statistics.median(rates),
                "#c2410c" if "stoker" in library else "#9aa5b1",
            )
            plot.barh(
                place, middle, color=colour, xerr=[[middle - min(rates)], [max(rates) - middle]]
            )
        plot.set_yticks(range(len(runs)), list(runs))
        plot.set_title(name, loc="left", fontweight="bold")
        plot.spines[["top", "right"]].set_visible(False)
    axes.flat[0].invert_yaxis()
    figure.supxlabel("thousand samples a second: the median, the lowest and the highest", size=10)
    figure.tight_layout()
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", help="a PNG file to draw")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - WORKLOADS.keys():
        parser.error(f"no workload {', '.join(unknown)}")
    header = ["Workload", "Loader", "Setting", "Samples/s", "To best peer", "CPU s", "Peak MB"]
    print(table(header, []), end="")
    results, limit_rows = {}, []
    with tempfile.TemporaryDirectory() as workloads.Photos.folder:
        apart(workloads.write_photos, workloads.Photos.folder)
        for name in arguments.workloads or WORKLOADS:
            best, results[name], limits = compare(name, arguments.rounds)
            if limits:
                alone, least = limits.values()
                share = median_rate(results[name]["stoker auto"]) / statistics.median(least)
                limit_rows.append(
                    [name, spread(alone), MIN_WORK[name], spread(least), f"{share:.0%}"]
                )
            for row in rows_for(name, best, results[name]):
                print(f"| {' | '.join(row)} |", flush=True)
    print("\n" + table(["Workload", *LIBRARIES], [summary_for(*x) for x in results.items()]))
    header = ["Bare loops, samples/s", "`__getitem__` alone", "With", "Then", '"auto" reaches']
    print(table(header, limit_rows))
    if arguments.chart:
        draw(results, arguments.chart)


if __name__ == "__main__":
    main()
