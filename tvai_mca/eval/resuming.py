"""When a run may go on from the rows of an earlier one."""

import json
from pathlib import Path

from tvai_mca.eval.records import Record, as_record
from tvai_mca.method.settings import FIELDS, Settings, from_json

_SUBJECTS = ("images", "questions")


def continued(began: Record, run: Record, place: Path) -> Record:
    """Both runs as one. They may differ in their arms, and in how many subjects they take."""
    both, changed = as_record(began, began.origin), []
    for name in sorted(began.keys() | run.keys()):
        old, new = began.get(name), run.get(name)
        if name == "settings" and old and new:
            # Compared as settings, so that one which the stored run predates takes its default.
            old_arms = arms_of(began)
            for arm, own in arms_of(run).items():
                if differing := _differences(old_arms.get(arm, own), own):
                    changed.append(f"settings for {arm} ({', '.join(differing)})")
                if twins := [x for x in old_arms if x != arm and x.casefold() == arm.casefold()]:
                    changed.append(f"capitals in the name {twins[0]}")  # one file, on some systems
            both[name] = old | {arm: own for arm, own in new.items() if arm not in old}
            continue
        if name in _SUBJECTS and isinstance(old, list) and isinstance(new, list):
            fewer, both[name] = sorted((new, old), key=len)
            agree = set(map(json.dumps, fewer)) <= set(map(json.dumps, both[name]))
        else:
            agree = old == new
        if not agree:
            changed.append(name)
    if changed:
        raise ValueError(f"{place} holds a run with other {', '.join(changed)}; use another")
    return both


def _differences(one: Settings, other: Settings) -> list[str]:
    first, second = (_in_effect(settings).to_json() for settings in (one, other))
    return [name for name in FIELDS if first.get(name) != second.get(name)]


def _in_effect(settings: Settings) -> Settings:
    """With the default for whatever a strength turns off."""
    idle = {
        "text_layers": settings.alpha == 0,
        "image_layers": settings.beta == 0,
        "cutoff": settings.gamma == 1,
        "against": settings.gamma == 1,
        "instruction_start": not (settings.alpha or settings.tables),
    }
    return Settings(**{name: x for name, x in vars(settings).items() if not idle.get(name)})


def arms_of(run: Record | None) -> dict[str, Settings]:
    """Stock comes first, even if a tool has sorted the file's keys."""
    if run is None:
        return {}
    stored = as_record(run.get("settings", {}), f'{run.origin}, "settings"')
    names = sorted(stored, key=lambda arm: arm != "stock")
    fields = {arm: from_json(stored[arm], run.origin) for arm in names}
    try:
        return {arm: Settings(**own) for arm, own in fields.items()}
    except (TypeError, ValueError) as error:
        raise ValueError(f"{stored.origin}: {error}") from None
