"""Every language model that we accept against eager attention, and the refusal of the rest."""

import copy
import importlib
import inspect

import pytest
import torch
import transformers
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.models.llama import modeling_llama as llama

import tvai_mca
from tests.support.devices import DEVICE
from tests.support.models import (
    NAME,
    TVAI,
    apply,
    assert_close,
    assert_same,
    cache_of,
    generate,
    ours,
)
from tvai_mca.benchmarks.tiny_models import DEPTH, make_batch, make_config, make_model
from tvai_mca.hf.compat import CACHE
from tvai_mca.hf.models.decoders import VERIFIED

# A config gets those of these fields that it declares.
SMALL = {
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["num_experts_per_tok", "moe_k", "moe_topk"], 2),
    **dict.fromkeys(["n_group", "topk_group", "n_shared_experts", "first_k_dense_replace"], 1),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 16),
    **dict.fromkeys(["shared_intermediate_size", "intermediate_size_mlp", "v_head_dim"], 16),
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim"], 8),
    "use_sliding_window": True,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 3, 2]}
SPECIAL = {
    **{
        name: {"rope_parameters": AXES | {"partial_rotary_factor": 1.0}}
        for name in VERIFIED
        if name.startswith(("qwen2_", "qwen3_", "glm", "cosmos", "paddle"))
        and name.endswith("_text")
    },
    "cohere_compass_text": {"rope_parameters": dict.fromkeys(SMALL["layer_types"], AXES)},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse", "sparse"]},
    "ernie4_5_vl_moe_text": {"rope_parameters": AXES, "moe_intermediate_size": [16, 16]},
    "hunyuan_vl_text": {"rope_parameters": AXES | {"mrope_section": [2, 2, 2, 2]}},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv"]},
    "mistral4": {"head_dim": 16},
}
FROM_FAMILY = {
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4_unified",
    "lfm2": "lfm2_vl",
    "lfm3": "lfm3_vl",
    "llama4_text": "llama4",
    "minimax_m3_vl_text": "minimax_m3_vl",
    "qwen3_5_moe_text": "qwen3_5_moe",
    "qwen3_5_text": "qwen3_5",
    "qwen3_omni_moe_text": "qwen3_omni_moe_thinker",
}


def tiny_config(model_type):
    """Every config gets a window of 7, which a model that has none must ignore."""
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks the model")
    if model_type in FROM_FAMILY:
        return make_config(FROM_FAMILY[model_type]).get_text_config()
    declared = transformers.CONFIG_MAPPING[model_type]
    fields = {name: value for name, value in SMALL.items() if hasattr(declared, name)}
    if not hasattr(declared, "sliding_window"):
        fields.pop("layer_types", None)
    if "kv_lora_rank" in fields:
        fields |= {"num_key_value_heads": 2, "head_dim": 8}
    fields |= {"sliding_window": 7, "initializer_range": 0.1} | SPECIAL.get(model_type, {})
    return make_config(model_type, **copy.deepcopy(fields))


def build(config):
    """The language model, or where it only serves a larger model, its stack of layers."""
    torch.manual_seed(0)
    if config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return transformers.AutoModelForCausalLM.from_config(config).eval().to(DEVICE)
    name = model_type_to_module_name(config.model_type)
    module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    stack = next(
        cls
        for cls in vars(module).values()
        if hasattr(cls, "config_class")
        and type(config) in (cls.config_class, *inspect.get_annotations(cls.__init__).values())
        and "self.rotary_emb" in inspect.getsource(cls.__init__)
    )
    return stack(config).eval().to(DEVICE)


def padded(ids, mask):
    mask = torch.nn.functional.pad(mask, (0, ids.shape[1] - mask.shape[1]), value=1)
    return {"input_ids": ids, "attention_mask": mask, "position_ids": mask.cumsum(dim=1) - mask}


@pytest.mark.parametrize("model_type", sorted(VERIFIED))
@torch.no_grad()
def test_an_accepted_decoder_equals_eager(model_type):
    if model_type == "lfm2_moe" and transformers.__version__.startswith("5.17."):
        pytest.skip("in this release it has no `rotary_emb`, so it is refused")
    config, (ids, mask) = tiny_config(model_type), make_batch("llava", "99", "9").values()
    config._attn_implementation = NAME
    model = build(config)
    first = model(**padded(ids[:, :-1], mask[:, :-1]), use_cache=True)
    step = padded(ids, mask)
    step |= {name: step[name][:, -1:] for name in ("input_ids", "position_ids")}
    actual = torch.cat([first[0], model(**step, **{CACHE: cache_of(first)})[0]], dim=1)
    if model.can_generate():  # both branches of contrast, which vanishing gains make equal
        tvai_mca.configure(model, alpha=1e-9, beta=1e-9, gamma=1.5)
        batch = {"input_ids": ids, "attention_mask": mask, "image_mask": ids > 30}
        output = generate(model, batch, 3, do_sample=False)
        ids = output.sequences[:, :-1]

    model.set_attn_implementation("eager")
    expected, real = model(**padded(ids, mask), use_cache=False)[0], mask.bool()
    assert_close(actual[real], expected[:, : real.shape[1]][real])
    if model.can_generate():
        assert_close(torch.stack(output.logits, dim=1), expected[:, -3:].float())


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("diffllama", "difference of two attentions"),
        ("gpt_oss", "sinks"),
        ("stablelm", "do not pass keywords"),
        ("nemotron", "do not pass keywords"),
        ("jamba", "no test has verified"),
        ("gpt2", "no test has verified"),
        ("bloom", "no test has verified|cannot change its attention"),
    ],
)
@pytest.mark.parametrize("way", ["alone", "bare", "in llava", "switched"])
def test_other_decoders_are_refused_at_load(model_type, cause, way):
    heads = {"num_key_value_heads": 2}
    config = make_config(model_type, **heads)
    loads = {
        "alone": lambda: make_model(model_type, NAME, **heads),
        "bare": lambda: transformers.AutoModel.from_config(config, attn_implementation=NAME),
        "in llava": lambda: make_model("llava", NAME, model_type=model_type, **heads),
        "switched": lambda: make_model(model_type, **heads).set_attn_implementation(NAME),
    }
    with pytest.raises(ValueError, match=f"this {model_type} language model: .*({cause})"):
        loads[way]()


def test_a_verified_type_is_refused_in_a_form_that_is_not():
    with pytest.raises(ValueError, match="needs an attention layer"):
        make_model("lfm2", NAME, layer_types=["conv"] * 3)
    with pytest.raises(ValueError, match="layers of type heavily_compressed_attention"):
        make_model("llama", NAME, layer_types=["heavily_compressed_attention"] * 3)
    config = tiny_config("deepseek_v3")
    config.v_head_dim = 8
    with pytest.raises(ValueError, match="different head sizes"):
        transformers.AutoModel.from_config(config, attn_implementation=NAME)


def test_generating_past_the_length_at_which_phi3_starts_again_is_refused():
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    text = {
        "rope_parameters": {"rope_type": "longrope", "rope_theta": 100.0, **factors},
        "original_max_position_embeddings": 12,
    }
    model, batch = make_model("phi3", NAME, **text), make_batch("llava", "9")
    assert_same(generate(model, batch, 4), generate(make_model("phi3", **text), batch, 4))
    with pytest.raises(ValueError, match="changes its RoPE at 13 tokens"):
        generate(model, batch, 5)


class OwnDecoder(transformers.LlamaPreTrainedModel):
    """Llama's parts under a `forward` from outside transformers."""

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = torch.nn.Embedding(config.vocab_size, config.hidden_size)
        self.rotary_emb, self.gradient_checkpointing = llama.LlamaRotaryEmbedding(config), False
        self.layers = torch.nn.ModuleList(llama.LlamaDecoderLayer(config, i) for i in range(DEPTH))
        self.norm = llama.LlamaRMSNorm(config.hidden_size)
        self.post_init()

    def forward(self, input_ids=None, **kwargs):
        return llama.LlamaModel.forward(self, input_ids=input_ids, **kwargs)


def test_a_users_own_decoder_runs_in_a_family_and_not_alone():
    model, batch = make_model("llava"), make_batch("llava", "3I4", "2I1")
    own = OwnDecoder(model.config.text_config).eval().to(DEVICE)
    own.load_state_dict(model.model.language_model.state_dict())
    model.model.language_model = own
    model.set_attn_implementation(NAME)
    apply(model, TVAI)
    assert_same(generate(model, batch), generate(ours("llava"), batch))
    with pytest.raises(ValueError, match="its family is not registered"):
        OwnDecoder(make_config("llama")).set_attn_implementation(NAME)
