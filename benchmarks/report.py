"""Tables and plots of benchmark results. Run it to rewrite the results in docs/performance.md."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tvai_mca.benchmarks.cases import SUITES
from tvai_mca.testing.machine import one_line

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


def path(folder: Path, device: str, extension: str) -> Path:
    slug = re.sub(r"\W+", "-", device.lower()).strip("-")
    return folder / f"{slug}.{extension}"


def load(folder: Path) -> dict[str, dict[str, Json]]:
    """Results by device and suite. A file holds a list of suites, or one alone."""
    devices: dict[str, dict[str, Json]] = {}
    for file in sorted(folder.glob("*.json")):  # a device's list comes after its lone suites
        try:
            stored = json.loads(file.read_bytes())
        except ValueError as error:
            raise ValueError(f"{file} is not JSON: {error}") from None
        for result in stored if isinstance(stored, list) else [stored]:
            if isinstance(result, dict) and {"device", "suite", "cases"} <= result.keys():
                devices.setdefault(result["device"], {})[result["suite"]] = result
    return devices


def failed(case: Json | None) -> bool:
    """Whether a case has no time of ours."""
    return case is None or "error" in case["contenders"]["ours"]


def table(rows: Iterable[Sequence[str]]) -> str:
    """Markdown, padded so that it reads well in a terminal too."""
    head, *body = rows
    widths = [max(3, *map(len, column)) for column in zip(head, *body, strict=True)]
    lines = [head, ["-" * width for width in widths], *body]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def heading(result: Json) -> str:
    flops, copy = result["ceilings"]["flops"] / 1e12, result["ceilings"]["bytes"] / 1e9
    ceilings = f"A matrix product reaches {flops:.3g} TFLOP/s, and a copy {copy:.0f} GB/s."
    return f"{one_line(result)} {ceilings}"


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
    ours = case["contenders"]["ours"].get("seconds")
    columns = {
        "time": lambda row: f"{_time(row['seconds'])} ±{row['spread']:.0%}",
        "over ours": lambda row: f"{row['seconds'] / ours:.2f}×" if ours else "",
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
    lines = [table(rows)] if timed else []
    for name, row in case["contenders"].items():
        lines += [f"{name}: {row[key]}" for key in ("error", "note") if key in row]
    if "plan_seconds" in case:
        lines.append(f"planning, once for all layers: {_time(case['plan_seconds'])}")
    return "\n".join(lines)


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
    operator = result["suite"] in SUITES
    memory = "peak" if operator else "cache"

    def ratio(x: float | None) -> str:
        return "" if x is None else f"{x:.2f}×"

    rows = [["case", "ours", *["planning"] * operator, "rate", memory, "best peer"]]
    rows[0] += [*["in graphs"] * graphs, *others]
    for label, case in cases.items():
        own, against = case["contenders"]["ours"], speedups(case)
        if "error" in own:
            rows.append([label, own["error"], *[""] * (len(rows[0]) - 2)])
            continue
        rows.append(
            [
                label,
                f"{_time(own['seconds'])} ±{own['spread']:.0%}",
                *[_time(case.get("plan_seconds"))] * operator,
                _rate(case, own, result),
                _size(own[f"{memory}_bytes"]),
                f"**{ratio(best)}**" if (best := best_peer(case)) else "",
                *[ratio(best_peer(case, "graph_seconds"))] * graphs,
                *(ratio(against.get(name)) for name in others),
            ]
        )
    notes = [
        f"In {label}, {row['note']}."
        for label, case in cases.items()
        for row in case["contenders"].values()
        if "note" in row
    ]
    if result["skipped"]:
        notes.append(f"Not reached in time: {'; '.join(result['skipped'])}.")
    return "\n\n".join([table(rows), *dict.fromkeys(notes)])


def sections(suites: dict[str, Json], picture: str) -> list[str]:
    """One device's results, as paragraphs of Markdown."""
    results = _in_order(suites.values())
    device, headings = results[0]["device"], {one_line(r): heading(r) for r in results}
    parts = [f"## Results on {device}", *(h.partition("; ")[2] for h in headings.values())]
    parts.append(f"![Ratios to the best peer]({picture})")
    return parts + [f"### {_TITLES[result['suite']]}\n\n{summary(result)}" for result in results]


def _in_order(results: Iterable[Json]) -> list[Json]:
    return sorted(results, key=lambda result: list(_TITLES).index(result["suite"]))


def plot(results: Iterable[Json], file: Path) -> None:
    from matplotlib.figure import Figure

    results = _in_order(results)
    bars = {
        f"{result['suite']}: {label}": best
        for result in results
        for label, case in result["cases"].items()
        if result["suite"] != "families" and (best := best_peer(case))
    }
    figure = Figure(figsize=(8, 1.4 + 0.22 * len(bars)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2b6cb0" if x >= 1 else "#c53030" for x in bars.values()]
    axes.bar_label(axes.barh(list(bars), list(bars.values()), color=colours), fmt=" %.2f×", size=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(title=results[0]["device"], xlabel="the best peer's time over ours")
    axes.margins(x=0.08)
    axes.set_ylim(len(bars) - 0.3, -0.7)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=90)


def _compiler_section(file: Path) -> str:
    reports = [json.loads(line) for line in file.read_bytes().splitlines()]
    rows = [
        ["target", "D", "kernel", "shared memory", "registers", "instructions by loop", "spills"]
    ]
    for r in reports:
        if not r["loops"] or (r["pass"], r["kernel"]) == ("training", "forward_kernel"):
            continue
        counts = ", ".join(str(loop["instructions"]) for loop in r["loops"])
        kernel = r["kernel"].removesuffix("_kernel") + ", twin" * (r["pass"] == "twin")
        kernel += "".join(f", {name}" for name in ("tables", "pages") if name in r["features"])
        cells = r["target"], r["dim"], kernel, f"{r['shared_bytes'] / 1024:.0f} KiB", r["registers"]
        rows.append([*map(str, cells), counts, str(sum(loop["spills"] for loop in r["loops"]))])
    about = f"Static counts from triton {reports[0]['triton']}, in bfloat16. They are not timings."
    return f"## Compiler figures\n\n{about}\n\n{table(rows)}"


def page() -> str:
    """Cards come before CPUs."""
    parts = [PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER.rstrip()]
    for device, suites in sorted(load(RESULTS).items(), key=lambda own: "threads" in own[0]):
        parts += sections(suites, path(Path("../benchmarks/results"), device, "png").as_posix())
    return "\n\n".join([*parts, _compiler_section(RESULTS / "compiler.jsonl")]) + "\n"


if __name__ == "__main__":
    for name, suites in load(RESULTS).items():
        plot(suites.values(), path(RESULTS, name, "png"))
    PAGE.write_text(page(), encoding="utf-8")
