"""Setting up a model that asks for our attention, or refusing it."""

from typing import Any

from tvai_mca.hf.compat import implementation, reset_implementation, set_implementation
from tvai_mca.hf.config import NAME, check_mca_applies, settings_of, store_settings
from tvai_mca.hf.install.roles import assign, has_role
from tvai_mca.hf.models.anatomy import mixers
from tvai_mca.hf.models.decoders import check_decoder, our_decoders, unsupported
from tvai_mca.hf.models.families import FAMILIES, unknown_family


def spare_towers(config: Any) -> None:
    """Before a model is built, leave the attention of its towers to transformers."""
    for name in config.sub_configs if config.model_type in FAMILIES else ():
        own = getattr(config, name, None)
        if own is not None and own is not config.get_text_config() and implementation(own) == NAME:
            reset_implementation(own)


def set_up(model: Any) -> None:
    """Set up one model whose parts are set up already. Doing it again changes nothing."""
    config, decoders = model.config, our_decoders(model)
    check_mca_applies(config, implementation(config.get_text_config()))
    passed_over = [part for part in model.modules() if "tvai_passed_over" in vars(part)]
    if not (decoders or passed_over or implementation(config) == NAME):
        return
    # Some checkpoints give their tower the model type of the whole.
    known = config.model_type in FAMILIES and bool(decoders or config.sub_configs)
    modalities = {"image", "video"}.intersection(model.input_modalities)
    text_alone = any(decoder.config is config for decoder in decoders)
    multimodal = bool(config.sub_configs or (modalities and not text_alone))
    if multimodal and not known and (decoders or model.can_generate()):
        raise unknown_family(config.model_type)

    text_config = config.get_text_config()
    if decoders:
        _assign_roles(model, decoders, known)
    elif any(part.config is text_config for part in passed_over) if known else model.can_generate():
        raise unsupported(text_config, "it is not a Llama-style stack of attention layers")
    elif not known:
        _pass_over(model)


def _assign_roles(model: Any, decoders: list[Any], known: bool) -> None:
    if model is decoders[0]:
        check_decoder(model)
        assign(model, "decoder")
        for mixer in mixers(model):
            assign(mixer, "mixer")
    for decoder in decoders:
        if known or not hasattr(decoder, "tvai_config"):
            decoder.tvai_config = model.config if known else decoder.config
    if getattr(model.config, "tvai_mca", None) is not None:
        store_settings(model.config, settings_of(model.config))  # which checks them
    if known and not any(has_role(part, "reader") for part in model.modules()):
        assign(model, "reader")
    if model.can_generate():
        assign(model, "generator")


def _pass_over(tower: Any) -> None:
    """A vision or audio tower keeps transformers' own attention."""
    config, stock = tower.config, tower.get_correct_attn_implementation(None, is_init_check=True)
    for own in (config, *(getattr(config, name) for name in config.sub_configs)):
        if own is not None and implementation(own) == NAME:
            set_implementation(own, stock)
            tower.tvai_passed_over = True
