"""What a batch's tokens are: segments, boosted rows, positions and padding."""

from typing import Any

import torch
from torch import Tensor

from tvai_mca.checks import Mode, check_device, check_tensor, check_values, execution_mode
from tvai_mca.plan import MAX_SEGMENTS, Keys, Plan, Window

_FIELDS = {
    "segments": ("integer", ("B", "S", "2")),
    "boost_from": ("integer", ("B",)),
    "positions": ("integer", ("B", "Lk")),
    "key_mask": ("boolean", ("B", "Lk")),
}


def _field(name: str) -> Any:
    return property(lambda self: self._fields[name].clone() if name in self._fields else None)


class Layout:
    """The description of a batch that `attention` needs beside q, k and v.

    Build it once per forward pass and give it to every layer: building reads the tensors on the
    host, the first call plans the work, and later calls do neither. It keeps copies of its
    arguments and does not change. A field of batch size 1 serves every batch entry.

    Args:
        segments: int (B, S, 2), disjoint half-open key ranges; empty ones are allowed.
        boost_from: int (B,), the sequence index of the first boosted query. Default: the last one.
        positions: int (B, Lk); query i sees key j iff positions[j] <= positions[i].
            Default: causal.
        key_mask: bool (B, Lk), False for padding.
    """

    def __init__(
        self,
        segments: Tensor | None = None,
        boost_from: Tensor | None = None,
        positions: Tensor | None = None,
        key_mask: Tensor | None = None,
    ) -> None:
        given = zip(_FIELDS, (segments, boost_from, positions, key_mask), strict=True)
        self._fields = _checked_copies({name: t for name, t in given if t is not None})
        self.n_segments = None if segments is None else segments.shape[1]
        # The latest call's sizes, and a plan for each window that has been asked for at them.
        self._plans: tuple[tuple[object, ...], dict[int | None, Plan]] = (), {}
        self._captured: list[Plan] = []
        fields = list(self._fields.values())
        self._mode: Mode = execution_mode(fields[0].device if fields else torch.device("cpu"))

        per_key = positions if positions is not None else key_mask
        self._sort = per_key is not None
        if per_key is not None and self._mode == "eager":
            batch = next((len(field) for field in fields if len(field) != 1), 1)
            n_keys = per_key.shape[1]
            self._sort = not self.keys(batch, n_keys, per_key.device).is_sorted()
        # Known on the host where it can be, so that a growing cache costs no synchronisation.
        self._extent: int | None = None
        if segments is not None and self._mode == "eager":
            self._extent = int(segments.max()) if segments.numel() else 0

    # Each of these is a copy, so that the layout and its plan stay as they were built.
    segments = _field("segments")
    boost_from = _field("boost_from")
    positions = _field("positions")
    key_mask = _field("key_mask")

    def __repr__(self) -> str:
        shapes = (f"{name}={tuple(field.shape)}" for name, field in self._fields.items())
        return f"Layout({', '.join(shapes)})"

    def plan(
        self,
        batch: int,
        n_queries: int,
        n_keys: int,
        device: torch.device,
        window: int | None = None,
    ) -> Plan:
        """Check the layout against a call's sizes and return its plan. Not public API."""
        sizes, mode = (batch, n_queries, n_keys, device), execution_mode(device)
        kept_sizes, kept = self._plans
        # A plan made inside a graph has values only there; one made outside can be captured.
        if mode not in (self._mode, "capture") or kept_sizes != sizes:
            kept = {}
        if window in kept:
            if mode == "capture":
                self._captured.append(kept[window])  # the graph will read it on every replay
            return kept[window]
        self._check_sizes(batch, n_keys, device)
        boost_from = self._fields.get("boost_from")
        first = n_keys - 1 if boost_from is None else boost_from[:, None]
        boosted = torch.arange(n_keys - n_queries, n_keys, device=device) >= first
        keys = self.keys(batch, n_keys, device)
        limit = None if window is None else Window(window)
        plan = keys.plan(boosted.expand(batch, -1), sort=self._sort, window=limit)
        if mode == self._mode:
            self._plans = sizes, {**kept, window: plan}
        return plan

    def keys(self, batch: int, n_keys: int, device: torch.device) -> Keys:
        """The fields with their defaults filled in. Not public API."""
        segments = self._fields.get("segments")
        labels = None if segments is None else _labels(segments, n_keys).expand(batch, -1)
        positions, key_mask = self._fields.get("positions"), self._fields.get("key_mask")
        if positions is None:
            positions = torch.arange(n_keys, device=device)
        if key_mask is None:
            key_mask = torch.ones(n_keys, dtype=torch.bool, device=device)
        return Keys(positions.expand(batch, -1), key_mask.expand(batch, -1), labels)

    def _check_sizes(self, batch: int, n_keys: int, device: torch.device) -> None:
        for name, field in self._fields.items():
            check_device(f"layout.{name}", field, "q", device)
            if field.shape[0] not in (1, batch):
                raise ValueError(f"layout.{name} has batch size {field.shape[0]}; q has {batch}")
            if field.ndim == 2 and field.shape[1] != n_keys:
                raise ValueError(f"layout.{name} covers {field.shape[1]} keys; k has {n_keys}")
        if self.n_segments is not None and (self._extent is None or self._extent > n_keys):
            check_values(self.segments <= n_keys, "layout.segments reach past the last key of k")


def _checked_copies(fields: dict[str, Tensor]) -> dict[str, Tensor]:
    copies: dict[str, Tensor] = {}
    for name, field in fields.items():
        check_tensor(name, field, *_FIELDS[name])
        for other, earlier in copies.items():
            check_device(name, field, other, earlier.device)
            same_batch = len(field) == len(earlier) or 1 in (len(field), len(earlier))
            same_keys = field.ndim != 2 or earlier.ndim != 2 or field.shape[1] == earlier.shape[1]
            if not (same_batch and same_keys):
                raise ValueError(
                    f"{name} has shape {tuple(field.shape)}, "
                    f"which does not match {other}, {tuple(earlier.shape)}"
                )
        copies[name] = field.clone() if name == "key_mask" else field.to(torch.int64, copy=True)
    if "segments" in copies:
        _check_segments(copies["segments"])
    if "boost_from" in copies:
        check_values(copies["boost_from"] >= 0, "boost_from must not be negative")
    return copies


def _check_segments(segments: Tensor) -> None:
    if segments.shape[2] != 2:
        raise ValueError(f"segments must have shape (B, S, 2); got {tuple(segments.shape)}")
    if segments.shape[1] > MAX_SEGMENTS:
        raise ValueError(f"segments has {segments.shape[1]} ranges; the limit is {MAX_SEGMENTS}")
    start, stop = segments.unbind(dim=2)
    check_values((start >= 0) & (start <= stop), "segments must have 0 <= start <= stop")
    # With empty ones moved to 0, disjoint ranges sort the same way by either end.
    starts, stops = (segments * (start < stop)[..., None]).sort(dim=1).values.unbind(dim=2)
    check_values(stops[:, :-1] <= starts[:, 1:], "segments must not overlap")


def _labels(segments: Tensor, n_keys: int) -> Tensor:
    """The segment of each key from 1, or 0: a running sum of steps at the segments' ends."""
    batch, count, _ = segments.shape
    height = torch.arange(1, count + 1, device=segments.device).expand(batch, -1)
    steps = segments.new_zeros(batch, n_keys + 1)
    steps = steps.scatter_add(1, segments[..., 0], height).scatter_add(1, segments[..., 1], -height)
    return steps[:, :-1].cumsum(dim=1)
