"""Turns a run recorded by `pytest bench --record=RUN` into report.md, ratios.png and scaling.png beside it.

With --baseline it also compares the two runs, and fails if cupyops has become slower or needs more memory.
"""

import argparse
import json
import sys
from collections import defaultdict
from pathlib import Path

from bench import figures
from bench.names import COPY, OURS, PLANNED, Target

MET, MISSED, UNMEASURED = "met", "**missed**", "unmeasured"


def read_lines(path):
    return map(json.loads, path.read_text().splitlines())


def load(path):
    """{workload: {contender: its line}}, in run order. A repeated case replaces the earlier one."""
    run = defaultdict(dict)
    for line in read_lines(path):
        if PLANNED not in line:
            run[line["work"]][line["contender"]] = line
    if not run:
        raise ValueError("it holds no benchmark")
    return dict(run)


def planned(path):
    """{workload: its targets}, whether it ran or not."""
    return {name: targets for line in read_lines(path) for name, targets in line.get(PLANNED, {}).items()}


def lines(run):
    return [line for workload in run.values() for line in workload.values()]


def setting(run):
    return {(line["device"], "tiny" if line["tiny"] else "full") for line in lines(run)}


def caption(run):
    first = lines(run)[0]
    if first["simulated"] or first["tiny"]:
        return f"{first['device']}, tiny sizes: device times here are no speed figures"
    bandwidths = [line["copy_bandwidth"] for line in lines(run) if not line.get("on_host")]
    return first["device"] + (f", copy bandwidth {bandwidths[0] / 1e12:.2f} TB/s" if bandwidths else "")


def versions(run):
    return ", ".join(f"{name} {version}" for name, version in lines(run)[0]["versions"].items())


def subject(workload):
    """The line of the contender that the targets are for, if it ran. By default that is cupyops on arrays."""
    return workload.get(next(iter(workload.values())).get("subject", OURS))


def ratio(workload, peers, quantity="seconds"):
    """The best measured peer's `quantity` divided by that of cupyops, or None if either is missing."""
    if not (ours := subject(workload)):
        return None
    values = [workload[peer][quantity] for peer in peers if peer in workload]
    if COPY in peers and ours.get("floor_bytes"):
        values.append(ours["floor_bytes"] / ours["copy_bandwidth"])
    return min(values) / ours[quantity] if values else None


def measured_peers(workload):
    return [contender for contender in workload if not contender.startswith(OURS)]


def verdict(workload, target):
    ours = workload and subject(workload)
    measurable = ours and (ours.get("on_host") or not ours["tiny"])
    if not measurable or (reached := ratio(workload, target.peers, target.quantity)) is None:
        return "", UNMEASURED
    if reached < target.ratio:
        return f"{reached:.2f}", MISSED
    if set(target.peers) <= {COPY, *workload}:
        return f"{reached:.2f}", MET
    return f"{reached:.2f} over the peers that ran", UNMEASURED


def target_table(run, all_targets):
    all_targets = all_targets | {name: next(iter(cases.values()))["targets"] for name, cases in run.items()}
    rows = [
        [name, f"{target.ratio}× {', '.join(target.peers)}", target.quantity, *verdict(run.get(name), target)]
        for name, targets in all_targets.items()
        for target in map(Target._make, targets)
    ]
    tally = ", ".join(f"{sum(row[-1] == word for row in rows)} {word}" for word in (MET, MISSED, UNMEASURED))
    table = figures.table(["Workload", "Target, over the best of", "In", "Reached", "Verdict"], rows)
    return f"Targets: {tally}.\n\n{table}"


def case_table(run):
    def microseconds(seconds):
        return f"{seconds * 1e6:,.1f}"

    def row(line):
        workload, (low, high) = run[line["work"]], line["quartiles"]
        ratios = [
            ratio(workload, x) if line is subject(workload) else None
            for x in (measured_peers(workload), [COPY])
        ]
        optional = [
            *((x, "{:.2f}".format) for x in ratios),
            (line.get("host_seconds"), microseconds),
            (line.get("wall_seconds"), microseconds),
            (line.get("peak_bytes"), figures.mebibytes),
            (line.get("error"), "{:.0e}".format),
        ]
        times = microseconds(line["seconds"]), microseconds(high - low)
        return [
            line["work"],
            line["contender"],
            *times,
            *("" if x is None else show(x) for x, show in optional),
        ]

    header = ["Workload", "Contender", "Median µs", "IQR µs", "× best peer", "× copy", "Host µs", "Wall µs"]
    return figures.table([*header, "Peak MiB", "Error"], map(row, lines(run)))


def draw(run, folder):
    to_peer, to_copy, times, peaks = {}, {}, defaultdict(dict), defaultdict(dict)
    for name, workload in run.items():
        if (ours := subject(workload)) and ours["targets"] and not ours.get("on_host"):
            if measured_peers(workload):
                to_peer[name] = ratio(workload, measured_peers(workload))
            if any(COPY in peers for _, peers, _ in ours["targets"]):
                to_copy[name] = ratio(workload, [COPY])
    for line in lines(run):
        if line.get("series"):
            legend = f"{line['series']}, {line['contender']}"
            times[legend][line["rows"]] = line["seconds"] * 1e3
            peaks[legend][line["rows"]] = line["peak_bytes"] / 2**20

    ratios = {"speed over the best peer": to_peer, "speed over a copy of the floor": to_copy}
    if panels := [figures.bars(label, {OURS: values}) for label, values in ratios.items() if values]:
        figures.plot(folder / "ratios.png", caption(run), panels, 2 + max(len(to_peer), len(to_copy)) / 5)
    if times:
        panels = [figures.curves("pairs", "milliseconds", times), figures.curves("pairs", "peak MiB", peaks)]
        figures.plot(folder / "scaling.png", caption(run), panels, 5)


def regressions(run, baseline, tolerance):
    """One message per regression. A slower median counts only if the two runs' quartiles do not overlap."""
    if setting(run) != setting(baseline):
        return [f"the runs differ in device or sizes: {setting(run)} and {setting(baseline)}"]
    shared = [
        (new, old)
        for new in lines(run)
        if new["contender"].startswith(OURS) and (old := baseline.get(new["work"], {}).get(new["contender"]))
    ]
    print(f"{len(shared)} cases of cupyops are in both runs")
    return [
        f"{new['work']}, {new['contender']}: {quantity} rose from {old[quantity]:.4g} to {new[quantity]:.4g}"
        for new, old in shared
        for quantity in ("seconds", "peak_bytes")
        if new.get(quantity, 0) > (1 + tolerance) * old.get(quantity, 0)
        and (quantity != "seconds" or new["quartiles"][0] > old["quartiles"][1])
    ] or ([] if shared else ["the runs have no case in common"])


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--baseline", type=Path, help="an earlier run on the same kind of card")
    parser.add_argument("--tolerance", type=float, default=0.05, help="the rise that passes (default: 0.05)")
    options = parser.parse_args(arguments)

    def read(path):
        try:
            return load(path)
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"{path} is no recorded run: {error}")

    run, baseline = read(options.run), options.baseline and read(options.baseline)
    summary = f"# {caption(run)}\n\n{versions(run)}\n\n{target_table(run, planned(options.run))}"
    print(summary)
    options.run.with_name("report.md").write_text(f"{summary}\n{case_table(run)}", encoding="utf-8")
    draw(run, options.run.parent)
    if baseline and (found := regressions(run, baseline, options.tolerance)):
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
