"""Timing on a noisy machine, and the lines that the benchmarks print."""

import statistics
import time

MISSED = []


def race(*jobs, rounds=5, clock=time.process_time):
    """Each job's median time. The jobs take turns, after one round that warms up."""
    times = [[] for _ in jobs]
    for _ in range(rounds + 1):
        for job, spent in zip(jobs, times):
            start = clock()
            job()
            spent.append(clock() - start)
    return [statistics.median(spent[1:]) for spent in times]


def drain(iterable):
    return sum(1 for _ in iterable)


def show(name, value, form=".2f", *, least=None, most=None, note=""):
    verdict = ""
    if least is not None or most is not None:
        holds = value >= least if most is None else value <= most
        target = f"at least {least:{form}}" if most is None else f"at most {most:{form}}"
        verdict = f"{'ok' if holds else 'MISSED'} ({target})"
        MISSED.extend([] if holds else [f"{name}: {value:{form}}, {target}"])
    print(f"{name:<66}{value:>10{form}}  {verdict:<24}{note}".rstrip(), flush=True)
