"""Random pipelines, each a function of its seed, with what each must give.

A pipeline is put together from texts of Python, so that a failure shows a program to run.
"""

import csv
import functools
import random
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import webdataset as wds

import wds_stages as ws
from tests.conformance import tables
from tests.conformance.data import LONGEST, write_data
from tests.conformance.guarantees import Pipeline
from tests.conformance.tables import RULES, SourceLine
from wds_stages.cli.main import main

# (samples, shards, every how manyth is broken). The first has fewer samples than some runs have readers, and the
# second has empty shards.
DATA = [(6, 1, 0), (10, 6, 0), (30, 2, 0), (30, 3, 7), (60, 5, 0), (60, 4, 11)]
FRACTIONS = (0.25, 0.5, 1, 1, 1.3, 2, 2.5)
LENIENT = ("wds.ignore_and_continue", "wds.warn_and_continue")


def write_all(folder):
    """Gives a function from a line of DATA to its shards, with a manifest of each part and a table to join."""

    @functools.cache
    def written(count, shards, broken):
        (own := folder / f"{count}-{shards}-{broken}").mkdir()
        data = write_data(own, count, shards, broken)
        for part in "ab":
            main(["index", *getattr(data, part), "--manifest", str(own / f"{part}.wsset"), "--fields", "score,lang"])
        with open(own / "table.csv", "w", newline="") as file:
            rows = [(row.key, f"about {row.key}", row.score % 4) for row in data.rows if row.score != 4]
            csv.writer(file).writerows([("key", "caption", "stars"), *rows])
        return data

    return written


def unlucky(key):
    return int(key[1:5]) % 5 == 3


def drop(sample):
    return None if unlucky(sample["__key__"]) else sample


def fail(sample):
    if unlucky(sample["__key__"]):
        raise RuntimeError("unlucky")
    return sample


def check(sample):
    """Loses the broken samples also under the rules that never look at their media."""
    if sample["jpg"] == b"broken":
        raise RuntimeError("broken")
    return sample


def every_row(data):
    return [*data.rows, *tables.segment_rows(data)]


NAMES = {"wds": wds, "drop": drop, "fail": fail, "check": check}


class Source(NamedTuple):
    """`text` has a place, `{}`, for the options of the whole. `times` holds the passes over each sample, by key."""

    text: str
    times: dict


class Draw(random.Random):
    def __init__(self, seed, written):
        super().__init__(seed)
        self.shape = self.choice(DATA)
        self.data = written(*self.shape)
        self.broken = {row.key for row in self.data.rows if row.broken}
        self.empty_part = False

    def chance(self, share):
        return self.random() < share

    def shards(self, part, handler, alone=False):
        listed, manifest = f"data.{part}", f"data.folder / '{part}.wsset'"
        twice = f"2 * {listed}"  # in a mix, each listing would take its own turns
        urls = self.choice([*[listed, manifest] * 3, *[twice] * alone, f"remote(*{listed})", f"remote({manifest})"])
        block_sizes = self.choices([None, None, None, max(4, self.shape[0] // 3), self.shape[0] - 1], k=2)
        cache = "cache=True, " * self.chance(0.3)
        source = f"ws.IndexedShards({urls}, block_size={block_sizes}[later], handler={handler}, {cache}{{}})"
        rows = [row for row in self.data.rows if row.part == part]
        choices = [
            (".where(lambda row: row.score >= 3, fields=['score'])", lambda row: row.score >= 3),
            (".where(lambda row: row.key[-1] != '2', id='not 2')", lambda row: row.key[-1] != "2"),
            (".where(\"score < 8 OR lang = 'x'\")", lambda row: row.score < 8 or row.lang == "x"),
            (".join(data.folder / 'table.csv', missing='none')", lambda row: True),
            (".join(data.folder / 'table.csv', missing='drop')", lambda row: row.score != 4),
            (".join(data.folder / 'table.csv', missing='none').where('stars > 0')", lambda row: row.score % 4),
            (".join(ws.IndexedShards(data.others), missing='none')", lambda row: True),
            (".compute(lambda s: dict(n=len(s['jpg'])), id='n').where('n > 0')", lambda row: True),
            (".split(0.7, 0.3)[0]", lambda row: row.key in self.split(part)),
        ]
        picked = {text[:5]: (text, keeps) for text, keeps in self.sample(choices, self.choice([0, 0, 1, 1, 2]))}
        for text, keeps in picked.values():
            source, rows = source + text, list(filter(keeps, rows))
        return Source(source, {row.key: 1 + (urls == twice) for row in rows})

    def segments(self, handler):
        urls = self.choice(["data.recordings", "remote(*data.recordings)"])
        text = f"ws.IndexedShards({urls}, handler={handler}, {{}}).segments(segment_table(data))"
        times = {row.key: 1 for row in tables.segment_rows(self.data)}
        return Source(text, times) if self.chance(0.5) else self.mix(f"dict(a={text.format('')})", {"a": times})

    def split(self, part):
        return {sample["__key__"] for sample in ws.IndexedShards(getattr(self.data, part)).split(0.7, 0.3)[0]}

    def groups(self, part, handler):
        whole, langs = self.shards(part, handler), {row.key: row.lang for row in self.data.rows}
        names = sorted({langs[key] for key in whole.times})
        if not names:
            return whole
        parts = {name: {key: n for key, n in whole.times.items() if langs[key] == name} for name in names}
        return self.mix(f"{whole.text.format('')}.group_by('lang')", parts)

    def mix(self, text, parts):
        """`parts` holds each part's passes, by key."""
        self.empty_part |= not all(set(times) - self.broken for times in parts.values())
        sizes = {name: sum(times.values()) for name, times in parts.items()}
        # Whether broken samples count in a part's size depends on whether the rule measures them.
        kind = "repeats" if self.broken or self.empty_part else self.choice(["repeats", "weights", "temperature"])
        if kind == "repeats":
            passes = {name: self.choice(FRACTIONS) for name in parts}
            amounts = f"repeats=dict({', '.join(f'{name}={times}' for name, times in passes.items())})"
        else:
            heat, total = self.choice([0.7, 3]), self.choice([None, 30, 77])
            weights = {n: self.randint(1, 4) if kind == "weights" else sizes[n] ** (1 / heat) for n in parts}
            each = (total or sum(sizes.values())) / sum(weights.values())
            passes = {name: weights[name] * each / sizes[name] for name in parts}
            given = ", ".join(f"{name}={weight}" for name, weight in weights.items())
            amounts = f"{f'weights=dict({given})' if kind == 'weights' else f'temperature={heat}'}, total={total}"
        times = {key: round(passes[name] * inner, 6) for name in parts for key, inner in parts[name].items()}
        return Source(f"ws.mix({text}, {amounts}, {{}})", times)

    def source(self, handler):
        if self.chance(0.1) and not self.broken:
            return self.segments(handler)
        if self.chance(0.5):
            return self.groups("a", handler) if self.chance(0.25) else self.shards("a", handler, alone=True)
        parts = {part: self.choice([self.shards, self.shards, self.groups])(part, handler) for part in "ab"}
        own = {part: source.text.format("") + self.choice(["", "", ".map(dict)"]) for part, source in parts.items()}
        return self.mix(f"dict(a={own['a']}, b={own['b']})", {part: source.times for part, source in parts.items()})

    def rule(self):
        """The text of a line of the table, or of one with numbers of its own."""
        size, budget = f"({self.randint(1, 9)} + later)", f"({self.randint(LONGEST + 8, 300)} + 20 * later)"
        shared = f"batch_multiple={self.choice([1, 1, 2])}, sync={self.choice(['cost', 'shape'])!r}"
        edges = self.choice(["", "[20]", "[8, 16, 32], pad_multiple=8"])
        capped = f"budget={budget}, batch_size={self.choice([None, f'{size} + 1'])}, {shared}"
        capacity, height, most = self.randint(LONGEST, 90), f"({self.randint(1, 3)} + later)", self.randint(12, 30)
        rows = f"rows={height}, max_samples={self.choice([None, None, 1, 3])}"
        overlong = self.choice(["truncate", "window", "split", "split"])
        cut = f"max_length={most}, overlong={overlong!r}"
        uses = f"lambda row: -(-row.length // {most})" if overlong == "split" else "lambda row: 1"
        own = [
            f"RuleLine(partial(ws.batched, {size}, transform=drawn), count, {size})",
            f"RuleLine(partial(buckets, ws.LengthBuckets({edges}), {capped}, **TOKENS), tokens, {budget})",
            f"RuleLine(partial(buckets, TIERS, budget={budget} * 16, {shared}), given, {budget} * 16)",
            f"RuleLine(partial(packs, {capacity}, {rows}), packed, {capacity} * {height})",
            f"RuleLine(partial(packs, {most}, {rows}, overlong={overlong!r}), packed, {most} * {height}, {uses})",
            f"RuleLine(partial(by_length, {cut}, {capped}), tokens, {budget}, {uses})",
        ]
        return self.choice(own) if self.chance(0.45) else f"RULES[{self.choice(list(RULES))!r}]"


@dataclass
class Case:
    """`legs` are the world sizes that take an epoch in turn. The `later` ones run `changed`, which may have
    larger batches and other blocks.

    With `faults` the pipeline must be refused, and with `excuses` it may be. Both are patterns for the error.
    """

    program: str
    pipeline: Pipeline
    changed: Pipeline
    legs: list
    workers: int
    steps: int
    faults: list
    excuses: list
    rng: random.Random


def draw_case(seed, written, server):
    draw = Draw(seed, written)
    between = draw.sample(
        [".decode()", ".decode('pil')", ".map(dict)", ".map_dict(cls=int)", ".rename(label='cls')"], draw.randint(0, 1)
    )
    loss = draw.choice([None] * 4 + [".map(drop)", ".map(fail)", ".map(fail, handler=wds.ignore_and_continue)"])
    odd = draw.choice([None] * 25 + [".shuffle(10)", ".select(bool)", ".batched(2)", ".slice(5)"])
    between = [".map(check)"] * bool(draw.broken) + [step for step in (loss, odd) if step] + between

    strict = "wds.reraise_exception"
    of_source = draw.choice([strict, *LENIENT * (1 + 2 * bool(draw.broken))])
    of_stage = draw.choice(["None"] * 6 + [strict, *LENIENT])
    source, rule = draw.source(of_source), draw.rule()
    lost = frozenset(key for key in source.times if key in draw.broken or (loss and unlucky(key)))
    raised = lost if loss == ".map(fail)" else lost & draw.broken
    tolerant = (of_source if of_stage == "None" else of_stage) in LENIENT

    options = f"seed={draw.randrange(100)}, shuffle={draw.choice([True, True, False, 'full'])!r}"
    remainder = draw.choice(["partial", "partial", "pad", "drop"])
    texts = {
        "source": f"lambda data, **ranks: {source.text.format(f'{options}, **ranks')}",
        "between": f"lambda dataset: dataset{''.join(between)}",
        "rule": rule,
        "stage": f"dict(remainder={remainder!r}, seed={draw.randrange(100)}, handler={of_stage})",
    }

    def remote(*paths):
        return [f"{server.url}/{Path(path).relative_to(server.folder)}" for path in paths]

    def built(later):
        names = vars(tables) | NAMES | {"remote": remote, "later": later}
        made = {name: eval(text, names) for name, text in texts.items()}
        line = SourceLine(made["source"], lambda row: source.times.get(row.key, 0), rows=every_row)
        return Pipeline(draw.data, made["rule"], line, made["stage"], {}, made["between"], lost)

    pipeline, changed = built(0), built(later := draw.randrange(2))

    excuses = ["has no samples"] * draw.empty_part + ["no samples|skipped everything"] * (lost >= set(source.times))
    excuses += ['"drop" leaves nothing'] * (remainder == "drop")
    faults = ["cannot come between"] * bool(odd)
    if raised and not tolerant:
        # A sample that an epoch may leave out need not be reached.
        reached = any(source.times[key] >= 1 for key in raised) and not (remainder == "drop" or pipeline.rule.endless)
        (faults if reached else excuses).append("|".join(f"sample {key} in" for key in raised))
    legs = [draw.choice([1, 2, 2, 3, 5]), *(draw.randint(1, 3) for _ in range(draw.randint(1, 2)))]
    workers, steps = draw.choice([0, 0, 0, 1, 2, 3]), draw.randint(1, 12)
    texts |= {"data": draw.shape, "ranks": legs, "workers": workers, "steps": steps, "later": later}
    program = "\n".join(f"{name} = {text}" for name, text in texts.items())
    return Case(program, pipeline, changed, legs, workers, steps, faults, excuses, draw)
