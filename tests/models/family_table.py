"""The tables of docs/models.md, from the sweep's own models. Run this module to rewrite them."""

import collections
import re
from pathlib import Path

from tests.support.models import NAME, SUPPORTED
from tvai_mca.benchmarks.tiny_models import make_model
from tvai_mca.hf.models import families
from tvai_mca.hf.models.anatomy import anatomy_of
from tvai_mca.hf.models.decoders import our_decoders

PAGE = Path(__file__).parents[2] / "docs/models.md"


def with_tables(page, model_of=lambda name: make_model(name, NAME)):
    rows = collections.defaultdict(list)
    for name in sorted(SUPPORTED):
        family, anatomy = families.FAMILIES[name], anatomy_of(our_decoders(model_of(name))[0])
        features = {
            "sliding window": any(own and not own.chunked for own in anatomy.windows),
            "chunked attention": any(own and own.chunked for own in anatomy.windows),
            "recurrent layers": anatomy.recurrent,
            "layers that share keys": len(set(anatomy.owners)) < len(anatomy.owners),
            "bidirectional tokens": family.blocks,
        }
        mca = f"no: {family.grids}" if isinstance(family.grids, str) else "yes"
        rows[mca, ", ".join(text for text, has in features.items() if has)].append(name)
    refused = collections.defaultdict(list)
    for name, reason in sorted(families.REFUSED.items()):
        refused[reason,].append(name)
    tables = {
        "supported": _table(["MCA", "also tested with"], sorted(rows.items(), reverse=True)),
        "refused": _table(["reason"], refused.items()),
    }
    for key, table in tables.items():
        page = re.sub(rf"(<!-- {key} -->\n)(\|.*\n)*", rf"\1{table}", page)
    return page


def _table(titles, rows):
    lines = [["model type", *titles], ["---"] * (1 + len(titles))]
    lines += [[", ".join(f"`{name}`" for name in names), *cells] for cells, names in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
