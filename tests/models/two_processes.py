"""Run in two processes: data-parallel training under accelerate, then tensor parallelism."""

import sys

import accelerate
import torch
import transformers

from tests.models.test_training import PROMPTS, dense_mask_loss, gradients, labelled
from tests.support.models import (
    TVAI,
    assert_matches_two_pass,
    generate,
    oracle,
    ours,
    with_mca,
    with_tables,
)
from tvai_mca.benchmarks import two_pass
from tvai_mca.benchmarks.tiny_models import make_batch, make_model

unused = accelerate.DistributedDataParallelKwargs(find_unused_parameters=True)
accelerator = accelerate.Accelerator(cpu=True, kwargs_handlers=[unused])
assert accelerator.num_processes == 2
method = with_mca(TVAI)

model, reference = ours("llava", method).train(), two_pass.install(make_model("llava")).train()
parallel = accelerator.prepare(model)
accelerator.backward(parallel(**labelled(PROMPTS[accelerator.process_index])).loss)
(sum(dense_mask_loss(reference, labelled(prompts)) for prompts in PROMPTS[:2]) / 2).backward()
torch.testing.assert_close(gradients(model), gradients(reference), atol=1e-4, rtol=1e-4)

heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
method = with_tables(method, **heads)
ours("llava", method, **heads).save_pretrained(sys.argv[1])
accelerator.wait_for_everyone()
sharded = transformers.AutoModelForImageTextToText.from_pretrained(sys.argv[1], tp_plan="auto")
batch = make_batch("llava", "3I4", "2I1")
output = generate(sharded, batch)
assert_matches_two_pass(output, oracle("llava", **heads), batch, method)
assert output["cache" if "cache" in output else "past_key_values"].layers[0].keys.shape[1] == 1
torch.distributed.destroy_process_group()
