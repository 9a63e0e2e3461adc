"""How a decoder's layers differ from each other: in window, in owning keys, or in having none."""

from typing import Any, NamedTuple

from tvai_mca.hf.compat import stock_config_class
from tvai_mca.plan import Window

ATTENTION = ("full_attention", "sliding_attention", "chunked_attention")
RECURRENT = ("conv", "linear_attention")
_READ_THE_LENGTH = ("llama4_text",)


class Anatomy(NamedTuple):
    """A *group* is the attention layers that have one window, or none. It shares a plan.

    windows: each group's.
    groups: each layer's group; None for a recurrent layer.
    owners: the layer whose keys each layer reads, which is mostly itself.
    reads_length: whether its attention layers ask the cache how long the sequence is.
    stock: whether the decoder is transformers' own, whose windows we know how to read.
    """

    windows: tuple[Window | None, ...]
    groups: tuple[int | None, ...]
    owners: tuple[int, ...]
    reads_length: bool
    stock: bool

    @property
    def recurrent(self) -> list[int]:
        return [layer for layer, group in enumerate(self.groups) if group is None]


def anatomy_of(decoder: Any) -> Anatomy:
    """Windows are read as transformers' masks read them: not every layer tells its attention."""
    config, kinds = decoder.config, layer_kinds(decoder)
    found = {kind: _window(config, kind) for kind in dict.fromkeys(kinds) if kind in ATTENTION}
    windows = tuple(dict.fromkeys(found.values()))
    groups = tuple(windows.index(found[kind]) if kind in found else None for kind in kinds)
    latest: dict[str, int] = {}
    owners = []
    for index, (kind, layer) in enumerate(zip(kinds, decoder.layers, strict=False)):
        if not getattr(getattr(layer, "self_attn", None), "is_kv_shared_layer", False):
            latest[kind] = index
        owners.append(latest[kind])
    stock = stock_config_class(decoder)
    reads_length = stock is not None and stock.model_type in _READ_THE_LENGTH
    return Anatomy(windows, groups, tuple(owners), reads_length, stock is not None)


def layer_kinds(decoder: Any) -> list[str]:
    """A model reads only the fields that its config class declares."""
    config = decoder.config
    declared = stock_config_class(decoder) or type(config)
    kinds = getattr(config, "layer_types", None) if hasattr(declared, "layer_types") else None
    default = "sliding_attention" if hasattr(declared, "sliding_window") else "full_attention"
    return list(kinds or [default] * config.num_hidden_layers)


def mixers(decoder: Any) -> list[Any]:
    """The modules that stand in the place of attention in recurrent layers."""
    layers = zip(layer_kinds(decoder), decoder.layers, strict=False)
    parts = (part for kind, layer in layers if kind in RECURRENT for part in layer.children())
    return [part for part in parts if hasattr(part, "layer_idx")]


def head_share(decoder: Any) -> tuple[int, int]:
    """Under tensor parallelism, which share of the heads is this process's, and of how many."""
    layers = (layer.self_attn for layer in decoder.layers if hasattr(layer, "self_attn"))
    meshes = (getattr(weight, "device_mesh", None) for weight in next(layers).parameters())
    if (mesh := next((mesh for mesh in meshes if mesh is not None), None)) is None:
        return 0, 1
    mesh = mesh["tp"] if "tp" in (mesh.mesh_dim_names or ()) else mesh
    return (mesh.get_local_rank(), mesh.size()) if mesh.ndim == 1 else (0, 1)


def _window(config: Any, kind: str) -> Window | None:
    name = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
    size = getattr(config, name[kind], None) if kind in name else None
    return Window(size, chunked=kind == "chunked_attention") if size else None
