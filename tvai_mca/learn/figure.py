"""A picture of a model's tables."""

from pathlib import Path

from matplotlib.figure import Figure

from tvai_mca.method.settings import Settings

_SEGMENTS = ("instruction", "image", "first token")


def draw_tables(settings: Settings, path: Path) -> None:
    tables = settings.tables
    figure = Figure(figsize=(12, 2.4 * len(tables)), layout="constrained")
    rows = figure.subplots(len(tables), len(_SEGMENTS), sharex=True, sharey=True, squeeze=False)
    for axes, (name, table) in zip(rows, tables.items(), strict=True):
        limit = float(table.abs().max()) or 1
        for own, segment, values in zip(axes, _SEGMENTS, table.permute(2, 1, 0), strict=True):
            shown = own.imshow(values, "RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
            own.set(title=f"{name}: {segment}", xlabel="layer", ylabel="head")
            own.label_outer()
        figure.colorbar(shown, ax=axes)
    figure.savefig(path, dpi=110)
