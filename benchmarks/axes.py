"""Buckets and packs on several lengths, beside the rules of NeMo, OmniBal and nanoVLM.

Those rules are written again here from their descriptions, and run on the same tables of sizes.
"""

import csv
import gzip
import time
from functools import partial

import numpy as np
import torch

import wds_stages as ws

from .measure import race, show

PAIRS = {  # the columns, the second's weight in the cost, the budget, and the most steps over the fewest
    "pairs_speech_read": ("duration", "tokens", 0.044, 284, 1.10),
    "pairs_text_wmt_ende": ("source_tokens", "target_tokens", 1, 2426, 1.20),
    "pairs_text_gsm8k": ("source_tokens", "target_tokens", 1, 4836, 1.20),
}
CAPACITY, LONGEST, MANY = 8192, 4096, 3_500_000
PACKS = ws.pack_batched(CAPACITY, size={"tokens": ws.Count("json.tokens"), "patches": ws.Count("json.patches")})


def columns(data, name):
    with gzip.open(data / f"sizes/{name}.csv.gz", "rt") as file:
        header, *rows = csv.reader(file)
    return dict(zip(header, zip(*rows)))


def batches_of(plan, ranks):
    return [plan.batch(step, rank).indices for step in range(len(plan)) for rank in range(ranks)]


def cells(weight, budget, seconds):
    size = {"a": (ws.Seconds if seconds else ws.Count)("json.a"), "b": ws.Count("json.b")}
    return ws.bucket_batched(ws.LengthBuckets(), size=size, budget=budget, cost=lambda n: n.a + weight * n.b)


def nemo(a, b, weight, budget, rng):
    """30 bins of equal total on the first axis, each cut into 5 of equal count on the second."""
    order = np.argsort(a)
    for own in np.split(order, np.cumsum(a[order]).searchsorted(np.arange(1, 30) * a.sum() / 30)):
        for rows in np.array_split(own[np.argsort(b[own])], 5):
            size = int(budget // (a[rows].max() + weight * b[rows].max()))
            yield from np.split(rng.permutation(rows), range(size, len(rows), size))


def padding(batches, lengths):
    return 1 - lengths.sum() / sum(len(rows) * lengths[rows].max() for rows in batches)


def mates_kept(first, second):
    batch_of = np.empty(sum(map(len, second)), int)
    for number, rows in enumerate(second):
        batch_of[rows] = number
    together = np.concatenate([np.unique(batch_of[rows], return_counts=True)[1] for rows in first])
    return (together * (together - 1)).sum() / sum(len(rows) * (len(rows) - 1) for rows in first)


def buckets(data, rng):
    for name, (*names, weight, budget, most) in PAIRS.items():
        a, b = (np.array(columns(data, name)[each], float) for each in names)
        stage, fewest = cells(weight, budget, speech := "speech" in name), np.ceil((a + weight * b).sum() / budget / 8)
        ours, again = (batches_of(ws.plan_epoch({"a": a, "b": b}, stage, world_size=8, epoch=n), 8) for n in (0, 1))
        theirs = list(nemo(a, b, weight, budget, rng))
        note = f"NeMo {np.ceil(len(theirs) / 8) / fewest:.2f}"
        show(f"{name}: steps over the fewest", len(ours) / 8 / fewest, most=most, note=note)
        for label, lengths, limit in zip(names, (a, b), (0.03, 0.095)):
            note = f"NeMo {padding(theirs, lengths):.1%}"
            show(
                f"{name}: padding of {label}", padding(ours, lengths), ".1%", most=limit if speech else None, note=note
            )
        show(f"{name}: batch-mates kept in the next epoch", mates_kept(ours, again), ".1%", most=0.2)
        if speech:
            rows, shards = rng.integers(len(a), size=MANY), [10_000] * (MANY // 10_000)
            one = ws.bucket_batched(ws.LengthBuckets(), budget=budget)
            plan = partial(ws.plan_epoch, world_size=8, shards=shards)
            jobs = partial(plan, {"a": a[rows], "b": b[rows]}, stage), partial(plan, ws.Sizes(length=a[rows]), one)
            two, single = race(*jobs, rounds=3)
            show("buckets: time to plan 3.5 million, over one axis", two / single, most=5, note=f"{two:.1f} s")
        elif "wmt" in name:
            training(a.astype(int), b.astype(int), ours, budget, rng)


def training(source, target, ours, budget, rng):
    """Every batch is within the same budget of padded tokens. A tenth of each epoch is timed."""

    def filled(order):
        batch = []
        for row in order:
            if batch and (len(batch) + 1) * (source[[*batch, row]].max() + target[[*batch, row]].max()) > budget:
                yield batch
                batch = []
            batch.append(row)
        yield batch

    torch.manual_seed(0)
    embed, head = torch.nn.Embedding(1000, 128), torch.nn.Linear(128, 1000)
    model = torch.nn.Transformer(128, 4, 2, 2, 512, dropout=0, batch_first=True)
    plans = {
        "two axes": ours,
        "one axis": list(filled(np.argsort(source))),
        "random": list(filled(rng.permutation(len(source)))),
    }
    spent, seen = dict.fromkeys(plans, 0.0), dict.fromkeys(plans, 0)
    for turn in range(32):
        for name, batches in plans.items():
            rows, began = batches[(2 * turn + 1) * len(batches) // 64], time.process_time()
            tokens = (embed(torch.ones(len(rows), side[rows].max(), dtype=torch.long)) for side in (source, target))
            head(model(*tokens)).logsumexp(-1).mean().backward()
            spent[name], seen[name] = spent[name] + time.process_time() - began, seen[name] + len(rows)
    rates = {name: seen[name] / spent[name] for name in plans}
    for name in ("one axis", "random"):
        show(f"an encoder-decoder's real samples a second, over {name}", rates["two axes"] / rates[name])


def vision_language(data, rng):
    """Gives a function from the share of the tokens that have no image to a table of (tokens, patches)."""
    tiled, pictures = columns(data, "vlm_internvl"), columns(data, "vlm_pictures")
    images = np.array([tiled["total_tokens"], tiled["tiles"]], int).T[rng.choice(len(tiled["tiles"]), 8000, False)] * [
        1,
        1024,
    ]
    merged = np.array(
        [
            sum(
                np.clip(round(int(w) / 28) * round(int(h) / 28), 4, 1280)
                for w, h in zip(widths.split(), heights.split())
            )
            for widths, heights in zip(pictures["widths"], pictures["heights"])
        ]
    )
    images = np.concatenate([images, np.stack([np.array(pictures["text_tokens"], int) + merged, 4 * merged], 1)])
    images = images[(images[:, 0] <= LONGEST) & (images[:, 1] > 0)]
    names = ("text_dolly", "text_gsm8k", "text_wikipedia_bert")
    text = np.concatenate([np.array(columns(data, name)["tokens"][:30_000], int) for name in names])
    text = np.stack([text, 0 * text], 1)[(text > 0) & (text <= LONGEST)]

    def table(share):
        total = min(text[:, 0].sum() / max(share, 1e-9), images[:, 0].sum() / (1 - share))
        drawn = zip(map(rng.permutation, (text, images)), (share, 1 - share))
        return rng.permutation(np.concatenate([own[np.cumsum(own[:, 0]) <= total * part + 0.5] for own, part in drawn]))

    return table


def omnibal(table, rng):
    """Packs at random until either limit is reached, keeps the rows that come near one, and goes round again."""
    limits, rows, left = (
        np.array([CAPACITY, CAPACITY * table[:, 1].sum() / table[:, 0].sum()]),
        [],
        np.arange(len(table)),
    )
    for last in [False] * 9 + [True]:
        made, load = [[]], 0
        for sample in rng.permutation(left):
            if made[-1] and (load + table[sample] > limits).any():
                made, load = [*made, []], 0
            made[-1].append(sample)
            load = load + table[sample]
        near = [last or (table[row].sum(0) >= limits - [128, 1024]).any() for row in made if row]
        rows += [row for row, kept in zip(made, near) if kept]
        left = np.array([sample for row, kept in zip(made, near) if not kept for sample in row], int)
    return rows


def nanovlm(table, rng):
    """For 512 samples at a time, the longest first, each goes to the emptiest row that has room."""
    rows = []
    for own in np.array_split(rng.permutation(len(table)), len(table) // 512):
        made = [[] for _ in range(-(-table[own, 0].sum() // CAPACITY))]
        for sample in own[np.argsort(-table[own, 0])]:
            row = min(made, key=lambda each: table[each, 0].sum())
            row.append(sample) if table[row, 0].sum() + table[sample, 0] <= CAPACITY else made.append([sample])
        rows += made
    return rows


def measured(rows, table, ranks):
    """The steps, the balance in language and in vision, and the share of steps where only some ranks have an image."""
    costs = np.array([[np.square(table[row, 0]).sum(), table[row, 1].sum()] for row in rows])
    language, vision = costs[: len(rows) // ranks * ranks].reshape(-1, ranks, 2).transpose(2, 0, 1)
    balances = ((own.max(1) / own.mean(1)).mean() for own in (language, vision[vision.any(1)]))
    return -(-len(rows) // ranks), *balances, (vision.any(1) & ~vision.all(1)).mean()


def packs(data, rng):
    mixed, one = vision_language(data, rng), ws.pack_batched(CAPACITY)
    for share in (0, 0.1, 0.5, 0.95):
        table = mixed(share)
        sizes = dict(zip(("tokens", "patches"), table.T))
        peers = {"OmniBal": omnibal(table, rng), "nanoVLM": nanovlm(table, rng)}
        for ranks, most in ((8, 1.02), (64, 1.03)):
            plan = partial(ws.plan_epoch, world_size=ranks, shards=list(map(len, np.array_split(table, 8 * ranks))))
            steps, language, vision, partly = measured(batches_of(plan(sizes, PACKS), ranks), table, ranks)
            theirs = {
                name: measured([rows[at] for at in rng.permutation(len(rows))], table, ranks)
                for name, rows in peers.items()
            }
            single, name = len(plan(ws.Sizes(length=table[:, 0]), one)), f"{share:.0%} text, {ranks} ranks"
            notes = [
                ", ".join(f"{peer} {own[at] / (1 if at else single):.2f}" for peer, own in theirs.items())
                for at in range(4)
            ]
            show(f"{name}: steps over one axis", steps / single, ".3f", most=1.005, note=notes[0])
            show(f"{name}: language balance", language, ".3f", most=most, note=notes[1])
            show(f"{name}: vision balance", vision, ".3f", most=most, note=notes[2])
            show(f"{name}: steps where only some ranks have an image", partly, most=0, note=notes[3])
    table = (half := mixed(0.5))[rng.integers(len(half), size=MANY)]
    plan = partial(ws.plan_epoch, world_size=64, shards=[10_000] * (MANY // 10_000))
    sizes = dict(zip(("tokens", "patches"), table.T))
    two, single = race(partial(plan, sizes, PACKS), partial(plan, ws.Sizes(length=table[:, 0]), one), rounds=3)
    show("packs: time to plan 3.5 million, over one axis", two / single, most=5, note=f"{two:.1f} s")


def run(data, scratch):
    buckets(data, np.random.default_rng(0))
    packs(data, np.random.default_rng(0))
