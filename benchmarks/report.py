"""Tables and plots of benchmark results. Run it to rewrite the results in docs/performance.md."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).resolve().with_name("results")
PAGE = Path(__file__).resolve().parents[1] / "docs" / "performance.md"
MARKER = "<!-- python -m benchmarks.report writes everything below -->\n"
_TITLES = {
    "generate": "Whole `generate`",
    "families": "`generate` on tiny models, which shows the host's time",
    "prefill": "TVAI prefill",
    "mca": "MCA forward",
    "training": "MCA forward and backward",
    "decode": "Boosted decode step",
    "twin": "Decode step of both branches",
}
Json = dict[str, Any]


def slug(name: str) -> str:
    return re.sub(r"\W+", "-", name.lower()).strip("-")


def load(folder: Path) -> dict[str, list[Json]]:
    """Each device's suites, in the page's order."""
    devices: dict[str, list[Json]] = {}
    for suite in _TITLES:
        for path in sorted(folder.glob(f"*-{suite}.json")):
            result = json.loads(path.read_bytes())
            devices.setdefault(result["device"], []).append(result)
    return devices


def table(rows: Iterable[Sequence[str]]) -> str:
    """Markdown, padded so that it reads well in a terminal too."""
    head, *body = rows
    widths = [max(3, *map(len, column)) for column in zip(head, *body, strict=True)]
    lines = [head, ["-" * width for width in widths], *body]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def heading(result: Json) -> str:
    packages = ", ".join(f"{name} {version}" for name, version in result["versions"].items())
    flops, copy = result["ceilings"]["flops"] / 1e12, result["ceilings"]["bytes"] / 1e9
    return (
        f"{result['device']}; {packages}. A {result['dtype']} matrix product reaches "
        f"{flops:.3g} TFLOP/s, and a copy {copy:.0f} GB/s."
    )


def _time(seconds: float | None) -> str:
    if seconds is None:
        return ""
    unit, scale = ("s", 1.0) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def _size(count: int | None) -> str:
    return "" if count is None else f"{count / 2**20:.1f} MiB"


def _rate(case: Json, row: Json, result: Json) -> str:
    if "work" not in case:
        return f"{case['batch'] / row['step_seconds']:.1f} tokens/s"
    ((kind, amount),) = case["work"].items()
    rate = amount / row.get("graph_seconds", row["seconds"])
    text = f"{rate / 1e12:.3g} TFLOP/s" if kind == "flops" else f"{rate / 1e9:.1f} GB/s"
    return f"{text} ({rate / result['ceilings'][kind]:.0%})"


def details(case: Json, result: Json) -> str:
    """Everything measured in one case."""
    columns = {
        "time": lambda row: f"{_time(row['seconds'])} ±{row['spread']:.0%}",
        "graph": lambda row: _time(row.get("graph_seconds")),
        "host": lambda row: _time(row.get("host_seconds")),
        "first token": lambda row: _time(row.get("first_token_seconds")),
        "rate": lambda row: _rate(case, row, result),
        "peak": lambda row: _size(row.get("peak_bytes")),
        "cache": lambda row: _size(row.get("cache_bytes")),
        "first call": lambda row: _time(row["first_call_seconds"]),
    }
    timed = {name: row for name, row in case["contenders"].items() if "seconds" in row}
    used = {title: cell for title, cell in columns.items() if any(map(cell, timed.values()))}
    rows = [["", *used]] + [[name, *(c(row) for c in used.values())] for name, row in timed.items()]
    errors = [
        f"{name}: {row['error']}" for name, row in case["contenders"].items() if "error" in row
    ]
    return "\n".join([table(rows), *errors])


def speedups(case: Json, key: str = "seconds") -> dict[str, float]:
    """Each other contender's time over ours; above 1, we are faster."""
    rows = case["contenders"]
    if key not in rows["ours"]:
        return {}
    return {
        n: row[key] / rows["ours"][key] for n, row in rows.items() if key in row and n != "ours"
    }


def best_peer(case: Json, key: str = "seconds") -> float | None:
    ratios = speedups(case, key).items()
    return min(
        (x for name, x in ratios if case["contenders"][name]["role"] == "peer"), default=None
    )


def summary(result: Json) -> str:
    """One line for each case, with every other contender as a multiple of our time."""
    cases = result["cases"]
    others = list(dict.fromkeys(name for case in cases.values() for name in speedups(case)))
    graphs = any(best_peer(case, "graph_seconds") for case in cases.values())
    memory = "cache" if result["suite"] in ("generate", "families") else "peak"

    def ratio(x: float | None) -> str:
        return "" if x is None else f"{x:.2f}×"

    rows = [["case", "ours", "rate", memory, "best peer", *["in graphs"] * graphs, *others]]
    for label, case in cases.items():
        own, against = case["contenders"]["ours"], speedups(case)
        if "error" in own:
            rows.append([label, own["error"], *[""] * (len(rows[0]) - 2)])
            continue
        rows.append(
            [
                label,
                f"{_time(own['seconds'])} ±{own['spread']:.0%}",
                _rate(case, own, result),
                _size(own[f"{memory}_bytes"]),
                f"**{ratio(best)}**" if (best := best_peer(case)) else "",
                *[ratio(best_peer(case, "graph_seconds"))] * graphs,
                *(ratio(against.get(name)) for name in others),
            ]
        )
    skipped = (
        f"\n\nNot reached in time: {'; '.join(result['skipped'])}." if result["skipped"] else ""
    )
    return table(rows) + skipped


def plot(results: list[Json], path: Path) -> None:
    from matplotlib.figure import Figure

    bars = {
        f"{result['suite']}: {label}": best
        for result in results
        for label, case in result["cases"].items()
        if result["suite"] != "families" and (best := best_peer(case))
    }
    figure = Figure(figsize=(8, 1.2 + 0.22 * len(bars)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2b6cb0" if x >= 1 else "#c53030" for x in bars.values()]
    axes.bar_label(axes.barh(list(bars), list(bars.values()), color=colours), fmt=" %.2f×", size=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(title=results[0]["device"], xlabel="the best peer's time over ours")
    axes.set_ylim(len(bars) - 0.3, -0.7)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)


def _compiler_section(path: Path) -> str:
    reports = [json.loads(line) for line in path.read_bytes().splitlines()]
    rows = [
        ["target", "D", "kernel", "shared memory", "registers", "instructions by loop", "spills"]
    ]
    for r in reports:
        if not r["loops"] or (r["pass"], r["kernel"]) == ("training", "forward_kernel"):
            continue
        counts = ", ".join(str(loop["instructions"]) for loop in r["loops"])
        kernel = r["kernel"].removesuffix("_kernel") + (", twin" if r["pass"] == "twin" else "")
        cells = r["target"], r["dim"], kernel, f"{r['shared_bytes'] / 1024:.0f} KiB", r["registers"]
        rows.append([*map(str, cells), counts, str(sum(loop["spills"] for loop in r["loops"]))])
    about = f"Static counts from triton {reports[0]['triton']}, in bfloat16. They are not timings."
    return f"## Compiler figures\n\n{about}\n\n{table(rows)}"


def page() -> str:
    parts = [PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER.rstrip()]
    for device, results in load(RESULTS).items():
        picture = f"![Ratios to the best peer](../benchmarks/results/{slug(device)}.png)"
        parts += [f"## Results on {device}", heading(results[0]).partition("; ")[2], picture]
        parts += [f"### {_TITLES[result['suite']]}\n\n{summary(result)}" for result in results]
    return "\n\n".join([*parts, _compiler_section(RESULTS / "compiler.jsonl")]) + "\n"


if __name__ == "__main__":
    for name, suites in load(RESULTS).items():
        plot(suites, RESULTS / f"{slug(name)}.png")
    PAGE.write_text(page(), encoding="utf-8")
