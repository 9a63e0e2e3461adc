"""Each family gives in vLLM what it gives in transformers."""

import pytest
import skimage.data
import torch
import vllm
from PIL import Image

from tests.support import smolvlm
from tests.vllm import checkpoints
from tests.vllm.engines import DEFAULT, OFF, SMALL, Ask, ask, assert_answers, engine, mixed, tables
from tvai_mca.vllm.startup import FAMILIES


@pytest.mark.parametrize("family", FAMILIES)
def test_a_mixed_batch_in_chunks(family, tmp_path):
    model, asks = checkpoints.save(family, tmp_path), mixed()
    with engine(model, tables(), max_num_batched_tokens=61) as llm:
        assert_answers(ask(llm, asks), model, asks, tables())


@pytest.mark.parametrize("family", ["idefics3", "gemma3"])
def test_a_checkpoint_saved_with_mca_and_tables(family, tmp_path):
    """The first has tiles, each a grid. The second has windows, and images that see themselves."""
    model, asks = checkpoints.save(family, tmp_path, positions="manhattan", **tables()), mixed()
    with pytest.raises(ValueError, match="saved with MCA positions, which vLLM alone would ignore"):
        vllm.LLM(model, **SMALL)
    with engine(model, max_num_batched_tokens=23, limit_mm_per_prompt={"image": 2}) as llm:
        assert_answers(ask(llm, asks), model, asks)
        again = ask(llm, asks[3:4])  # from the prefix cache, which may end inside a grid
        assert again[0].num_cached_tokens >= 32
        assert_answers(again, model, asks[3:4])


def test_two_processes_share_the_heads_and_their_tables(tmp_path):
    if torch.cuda.device_count() == 1:
        pytest.skip("needs two GPUs, or none")
    model, asks = checkpoints.save("llava", tmp_path), mixed(3)
    with engine(model, tables(), tensor_parallel_size=2) as llm:
        assert_answers(ask(llm, asks), model, asks, tables())


def test_real_smolvlm():
    smolvlm.require()
    photo = Image.fromarray(skimage.data.astronaut())
    methods = {"preset": "generic", "alpha": 0.93, "gamma": 1.5}, OFF, DEFAULT
    asks = [Ask((photo, "Describe the image."), method, 12) for method in methods]
    asks[0] = asks[0]._replace(system="You are brief.")  # which needs the Hub's chat template
    model, settings = smolvlm.SMOLVLM, {"preset": "smolvlm-256m"}
    options = {"mm_processor_kwargs": {"do_image_splitting": False}, "max_num_batched_tokens": 83}
    with engine(model, settings, **options, limit_mm_per_prompt={"image": 1}) as llm:
        outputs = ask(llm, asks)
    assert_answers(outputs, model, asks, settings, processor=smolvlm.processor())
    assert len({output.outputs[0].text for output in outputs}) > 1
