"""Prints the ratios of medians in `results.json` as Markdown. With `--docs`, updates the manual too."""

import json
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent

# The work, our lane, the peer (of whose lanes the fastest counts), and the goal for peer / ours.
COMPARISONS = [
    ("load GPT-2", "ours V1", "TensorFlow V1", 12),
    ("load GPT-2", "ours V1", "safetensors", 2),
    *[
        ("load GPT-2", f"ours {own}", *peer)
        for own in ("V2", "package")
        for peer in [("TensorFlow V2", 4), ("safetensors", 2)]
    ],
    ("load GPT-2", "ours safetensors", "safetensors", None),
    *[("load GPT-2", f"ours {own}, copy=False", "safetensors", 5) for own in ("V2", "safetensors")],
    ("load GPT-2", "ours V1, mmap=False", "TensorFlow V1", None),
    ("load GPT-2", "ours V2, mmap=False", "TensorFlow V2", None),
    *[("load GPT-2 a third time", "ours V2", peer, 1) for peer in ("TensorFlow V2", "safetensors")],
    *[("fill a torch module", own, "safetensors", 1) for own in ("ours V2", "ours safetensors")],
    *[("fill a torch module", own, "safetensors", None) for own in ("ours load_state_dict", "ours dcp.load")],
    *[(f"load {suffix}", "ours", "h5py", 1.5) for suffix in (".keras", ".h5")],
    ("load .npz", "ours", "np.load", 2),
    ("save GPT-2", "ours V1", "TensorFlow V1", 10),
    ("save GPT-2", "ours V1", "safetensors", 1),
    *[
        ("save GPT-2", f"ours {own}", *peer)
        for own in ("V2", "package")
        for peer in [("TensorFlow V2", 3), ("safetensors", 1)]
    ],
    ("save GPT-2", "ours safetensors", "safetensors", None),
    ("durable save GPT-2", "ours V2", "safetensors and fsync", None),
    ("64 columns", "ours V1", "TensorFlow V1", 20),
    ("64 columns", "ours V2", "TensorFlow V2", 12),
    ("load 20,000 small", "ours V2", "TensorFlow V2", 25),
    ("load 20,000 small", "ours V2", "safetensors", 3),
    *[
        (f"{verb} {what}", "ours V1", "TensorFlow V1", None)
        for what in ("int64", "float16", "strings")
        for verb in ("load", "save")
    ],
    *[(f"{verb} strings", "ours V2", "TensorFlow V2", None) for verb in ("load", "save")],
    ("new process", "ours import only", "import numpy", 1 / 1.1),
    ("new process", "ours", "import numpy", 1 / 1.25),
    ("new process", "ours", "TensorFlow", None),
    ("Examples", "ours", "tf.data", 10),
    *[("wide Examples", "ours", peer, 8) for peer in ("tf.data", "tf.data in a graph")],
    ("wide Examples as Arrow with nulls", "ours to_arrow", "plain Loader", None),
    ("records command", "ours", "plain Loader", 1),
    ("records command", "ours --count", "plain Loader", None),
    ("2,000 features named 0001/value", "ours", "value/0001", 1 / 1.2),
    *[
        (f"300 batches of 50,000 files, {order}", "ours", "500 files", 1 / 1.2)
        for order in ("in order", "shuffled")
    ],
    ("300 batches of 5,000 sources", "ours", "50 sources", None),
    ("Examples of 100 kB", "ours", "tf.data", None),
    ("Examples in 8 gzip shards", "ours", "tf.data", None),
    ("write Examples", "ours dicts", "TensorFlow", 1.5),
    ("write Examples", "ours write_batch", "TensorFlow", 15),
    *[("shuffled epoch of Examples", own, "plain Loader", 1 / 1.3) for own in ("ours Mix", "ours select")],
    *[
        ("SQL over 2 of 200 features", own, "opened with those two", goal)
        for own, goal in (("ours columns=", 1 / 1.2), ("ours columns=, inferring too", None))
    ],
    ("Examples as Arrow", "ours to_arrow", "plain Loader", 1 / 1.3),
    ("shuffled epoch", "ours", "tf.data", 10),
    ("shuffled epoch", "ours", "np.memmap", 1.8),
    ("token windows", "ours", "np.stack", 10),
    ("token windows", "ours", "sliding_window_view", 1.1),
    ("5 GB checkpoint", "ours convert", "cp and sync", 1 / 1.5),
    *[
        (work, "ours", "torch", 1.5)
        for work in ("dcp.save", "dcp.save, synced", "dcp.load", "dcp.load, resharded")
    ],
    *[
        (f"{verb} a run, {size}", "ours", "torch", None)
        for size in ("large", "many")
        for verb in ("save", "restore")
    ],
    ("save after 10,000 steps", "ours", "one listing", None),
]

# As above. Their table also has the memory of both sides.
SAMPLE_COMPARISONS = [
    ("shuffled, decoded steps", "ours", "tf.data", 1.2),
    ("shuffled steps, not decoded", "ours", "a record a sample", 0.5),
    ("outline episodes", "ours", "verify", 0.5),
    ("decode, crop and resize JPEGs", "ours", "tf.data", 1.1),
    ("decode, crop and resize JPEGs", "ours", "tf.data's decode_and_crop_jpeg", None),
]
SAMPLE_FACTS = ["10 shuffled batches of steps", "open 1 million steps", "open 10 million steps"]

COLD_WAYS = ("ours Loader", "ours records[indices]")
# As above, and then the most megabytes that our lane may read from the disk.
COLD_COMPARISONS = [
    *[
        (work, own, "fadvise and pread", 1, 120)
        for work in ("40 shuffled batches of fixed-length records", "20 shuffled batches of TFRecords")
        for own in COLD_WAYS
    ],
    *[
        (f"epoch of {kind} under eviction", own, "fadvise and pread", 1, None)
        for kind in ("fixed-length records", "TFRecords")
        for own in COLD_WAYS
    ],
    ("100 random rows", "ours", "one pass", 20, 40),
    *[
        (f"epoch of {kind} in gzip shards", "ours cache_dir", "plain files", 1 / 1.1, None)
        for kind in ("fixed-length records", "TFRecords")
    ],
    ("load GPT-2 from the disk", "ours", "safetensors", 1, None),
]

BARE_BYTES = "obstore's bare bytes"
# As in COMPARISONS, and then the most that our lane may use of what the proxy counts.
REMOTE_COMPARISONS = [
    ("load GPT-2 from a bucket", "ours V2", BARE_BYTES, 0.9, {}),
    ("load GPT-2 from a bucket", "ours V2", "runai-model-streamer", 2.5, {}),
    ("load GPT-2 from a bucket", "ours safetensors", "runai-model-streamer", 2.5, {}),
    ("load GPT-2 from a bucket", "ours convert", "ours V2", 0.67, {}),
    ("load GPT-2 from a bucket", "ours diff", "ours V2", 0.67, {}),
    *[
        (f"open, and read a {size} tensor", own, "obstore", None, limits)
        for size, limits in [("small", {"requests": 5, "extra MB": 2}), ("large", {"extra MB": 2})]
        for own in ("ours V2", "ours safetensors")
    ],
    ("save GPT-2 to a bucket", "ours", "obstore.put", 1, {}),
    ("iterate TFRecords in a bucket", "ours", BARE_BYTES, 0.9, {}),
    ("iterate TFRecords in a bucket", "ours", "s3torchconnector", 2, {}),
    ("shuffled epoch from a bucket", "ours", "obstore", 1, {}),
]

# The bars of the chart: a label, and the work, our lane and the peer of a row above.
CHARTED = [
    ("Load GPT-2, V1 / TensorFlow", "load GPT-2", "ours V1", "TensorFlow V1"),
    ("Load GPT-2, V2 / TensorFlow", "load GPT-2", "ours V2", "TensorFlow V2"),
    ("Load GPT-2, V2 / safetensors", "load GPT-2", "ours V2", "safetensors"),
    ("Load GPT-2, .h5 / h5py", "load .h5", "ours", "h5py"),
    ("Fill a torch module / safetensors", "fill a torch module", "ours V2", "safetensors"),
    ("Save GPT-2, V2 / TensorFlow", "save GPT-2", "ours V2", "TensorFlow V2"),
    ("Parse Examples / tf.data", "Examples", "ours", "tf.data"),
    ("Parse 200 features / tf.data", "wide Examples", "ours", "tf.data in a graph"),
    ("Decode robot steps / tf.data", "shuffled, decoded steps", "ours", "tf.data"),
    ("Decode and crop JPEGs / tf.data", "decode, crop and resize JPEGs", "ours", "tf.data"),
    ("Shuffle fixed-length records / np.memmap", "shuffled epoch", "ours", "np.memmap"),
    ("Load GPT-2 from a bucket / its bare bytes", "load GPT-2 from a bucket", "ours V2", BARE_BYTES),
]


def milliseconds(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(headings, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *rows])


def times_of_peer(times, work, peer):
    """Its lanes are named "peer" or "peer, way"."""
    return [time for (other, lane), time in times.items() if other == work and lane.split(",")[0] == peer]


def compare(times):
    """Skips the comparisons whose lanes were not run."""
    for work, own, peer, goal in COMPARISONS:
        theirs = times_of_peer(times, work, peer)
        if theirs and (work, own) in times:
            yield work, own, peer, times[work, own], min(theirs), goal


def label_of(work, own):
    way = own.removeprefix("ours").strip()
    return f"{work}, {way}" if way else work


def judged(goal, is_met):
    return goal if is_met else f"{goal}, **missed**"


def cold_table(times, facts):
    rows = []
    for work, own, peer, goal, most_megabytes in COLD_COMPARISONS:
        if (work, own) not in times or (work, peer) not in times:
            continue
        ratio = times[work, peer] / times[work, own]
        our_megabytes = facts[work, own]["MB read"]
        goals = [judged(f"{goal:.3g}", ratio >= goal)]
        if most_megabytes is not None:
            goals.append(judged(f"{most_megabytes} MB", our_megabytes <= most_megabytes))
        ours = [label_of(work, own), milliseconds(times[work, own]), f"{our_megabytes:,.0f}"]
        theirs = [peer, milliseconds(times[work, peer]), f"{facts[work, peer]['MB read']:,.0f}"]
        rows.append([*ours, *theirs, f"{ratio:.2f}", "; ".join(goals)])
    headings = ["Work", "Ours, ms", "Ours, MB read", "Peer", "Peer, ms", "Peer, MB read", "Ratio", "Goal"]
    return table(headings, rows)


def remote_table(times, facts):
    rows = []
    for work, own, peer, goal, limits in REMOTE_COMPARISONS:
        theirs = times_of_peer(times, work, peer)
        if (work, own) not in times or not theirs:
            continue
        ratio = min(theirs) / times[work, own]
        counted = facts[work, own]
        goals = [] if goal is None else [judged(f"{goal:.3g}", ratio >= goal)]
        for unit, most in limits.items():
            goals.append(judged(f"{most} {unit}", counted[unit] <= most))
        ours = [label_of(work, own), milliseconds(times[work, own])]
        traffic = [f"{counted['requests']:,}", f"{counted['MB moved']:,.2f}"]
        rows.append([*ours, *traffic, peer, milliseconds(min(theirs)), f"{ratio:.2f}", "; ".join(goals)])
    return table(["Work", "Ours, ms", "Requests", "MB moved", "Peer", "Peer, ms", "Ratio", "Goal"], rows)


def listed(facts):
    return ", ".join(f"{value:,} {unit}" for unit, value in facts.items())


def sample_tables(times, facts):
    compared = []
    for work, own, peer, goal in SAMPLE_COMPARISONS:
        if (work, own) not in times or (work, peer) not in times:
            continue
        ratio = times[work, peer] / times[work, own]
        verdict = "" if goal is None else judged(f"{goal:.3g}", ratio >= goal)
        ours = [work, milliseconds(times[work, own]), listed(facts[work, own])]
        theirs = [peer, milliseconds(times[work, peer]), listed(facts[work, peer])]
        compared.append([*ours, *theirs, f"{ratio:.2f}", verdict])
    counted = [
        [label_of(work, lane), milliseconds(time), listed(facts[work, lane])]
        for (work, lane), time in times.items()
        if work in SAMPLE_FACTS
    ]
    headings = ["Work", "Ours, ms", "Our memory", "Peer", "Peer, ms", "Its memory", "Ratio", "Goal"]
    return f"{table(headings, compared)}\n\n{table(['Work', 'ms', 'Counted'], counted)}"


def tables(times, facts):
    compared, scaled = [], []
    for work, own, peer, ours, theirs, goal in compare(times):
        verdict = "" if goal is None else judged(f"{goal:.3g}", theirs / ours >= goal)
        label = label_of(work, own)
        compared.append(
            [label, milliseconds(ours), peer, milliseconds(theirs), f"{theirs / ours:.2f}", verdict]
        )
    for work in [work for work, lane in times if lane == "size 10" and (work, "size 1") in times]:
        small, large = times[work, "size 1"], times[work, "size 10"]
        memory = " to ".join(str(facts[work, lane].get("added MB", "")) for lane in ("size 1", "size 10"))
        scaled.append(
            [work, milliseconds(small), milliseconds(large), f"{large / small:.1f}", memory.strip(" to")]
        )
    timed = {(work, own) for work, own, *_ in compare(times)}
    shown_apart = {work for work, *_ in COLD_COMPARISONS + REMOTE_COMPARISONS + SAMPLE_COMPARISONS}
    shown_apart.update(SAMPLE_FACTS)
    others = [
        [
            work,
            lane.removeprefix("ours").strip(),
            milliseconds(time),
            ", ".join(f"{value} {unit}" for unit, value in facts[work, lane].items()),
        ]
        for (work, lane), time in times.items()
        if lane.startswith("ours")
        and work not in shown_apart
        and ((work, lane) not in timed or facts[work, lane])
    ]
    return {
        "peers": table(["Work", "Ours, ms", "Peer", "Peer, ms", "Ratio", "Goal"], compared),
        "scaling": table(["Work", "A tenth, ms", "Whole, ms", "Growth", "Added memory, MB"], scaled),
        "others": table(["Work", "Way", "ms", "Memory"], others),
        "samples": sample_tables(times, facts),
        "cold": cold_table(times, facts),
        "remote": remote_table(times, facts),
    }


def chart(times, path):
    import matplotlib.pyplot as plt

    labels = [label for label, *_ in reversed(CHARTED)]
    ratios = [
        min(times_of_peer(times, work, peer)) / times[work, own] for _, work, own, peer in reversed(CHARTED)
    ]
    figure, axes = plt.subplots(figsize=(8, 4.5), layout="constrained")
    colors = ["#2a6fb0" if ratio >= 1 else "#c8553d" for ratio in ratios]
    bars = axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colors)
    axes.bar_label(bars, [f"{ratio:.2g}" for ratio in ratios], padding=2)
    axes.set(xscale="log", xlim=(min(*ratios, 1) / 1.6, max(ratios) * 1.6))
    axes.set_xticks([1, 2, 5, 10])
    axes.minorticks_off()
    axes.set_xlabel("the peer's time / ours (left of 1, the peer is faster)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="black", linewidth=0.8)
    figure.savefig(path, dpi=100)


def main():
    results = json.loads((ROOT / "benches/results.json").read_text())["benchmarks"]
    lanes = {(result["group"], result["extra_info"].pop("lane")): result for result in results}
    times = {key: result["stats"]["median"] * 1000 for key, result in lanes.items()}
    made = tables(times, {key: result["extra_info"] for key, result in lanes.items()})
    print(*made.values(), sep="\n\n")
    if "--docs" in sys.argv:
        page = ROOT / "docs/performance.md"
        marked = r"(?s)(<!-- (\w+) -->\n).*?(<!-- end -->)"
        page.write_text(
            re.sub(marked, lambda found: f"{found[1]}{made[found[2]]}\n{found[3]}", page.read_text())
        )
        chart(times, ROOT / "docs/performance.png")


if __name__ == "__main__":
    main()
