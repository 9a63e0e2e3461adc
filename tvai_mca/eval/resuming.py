"""When a run may go on from the rows of an earlier one."""

import json
from pathlib import Path

from tvai_mca.eval.records import Record, as_record
from tvai_mca.method.settings import Settings, from_json

_SUBJECTS = ("images", "questions")


def continued(began: Record, run: Record, folder: Path) -> Record:
    """Both runs as one. They may differ in their arms, and in how many subjects they take."""
    both, changed = as_record(began, began.origin), []
    for name in sorted(began.keys() | run.keys()):
        old, new = began.get(name), run.get(name)
        if name == "settings" and old and new:
            # Compared as settings, so that one which the stored run predates takes its default.
            old_arms, new_arms = arms_of(began), arms_of(run)
            agree = all(old_arms.get(arm, own) == own for arm, own in new_arms.items())
            both[name] = new | old
        elif name in _SUBJECTS and isinstance(old, list) and isinstance(new, list):
            fewer, both[name] = sorted((new, old), key=len)
            agree = set(map(json.dumps, fewer)) <= set(map(json.dumps, both[name]))
        else:
            agree = old == new
        if not agree:
            changed.append(name)
    if changed:
        raise ValueError(f"{folder} holds a run with other {', '.join(changed)}; use another")
    return both


def arms_of(run: Record | None) -> dict[str, Settings]:
    if run is None:
        return {}
    stored = as_record(run.get("settings", {}), f'{run.origin}, "settings"')
    fields = {arm: from_json(own, run.origin) for arm, own in stored.items()}
    try:
        return {arm: Settings(**own) for arm, own in fields.items()}
    except (TypeError, ValueError) as error:
        raise ValueError(f"{stored.origin}: {error}") from None
