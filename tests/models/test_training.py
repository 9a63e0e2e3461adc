"""Training with MCA, against the dense-mask method."""

import subprocess
import sys

import peft
import pytest
import torch
import transformers

from tests.support.devices import DEVICE, each_backend
from tests.support.models import OFF, TVAI, ours, with_mca
from tvai_mca.benchmarks import two_pass
from tvai_mca.benchmarks.tiny_models import IMAGE, PAD, make_batch, make_model
from tvai_mca.benchmarks.two_pass import TwoPass

PROMPTS = [("3I5", "9", "1I2I3"), ("I7", "6I2", "4"), ("2I9", "5", "8I1")]


def labelled(prompts, family="llava"):
    batch = make_batch(family, *prompts, side="right")
    ids = batch["input_ids"]
    return batch | {"labels": ids.masked_fill((ids == IMAGE) | (ids == PAD), -100)}


def dense_mask_loss(model, batch, family="llava"):
    method = with_mca(OFF, family)
    return TwoPass(model, batch, method).forward(method).loss


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.filterwarnings("ignore:.gradient_checkpointing")  # the name that every release has
@each_backend
@pytest.mark.parametrize(
    ("family", "checkpointing"), [("llava", None), ("llava", True), ("paligemma", False)]
)
def test_gradients_equal_the_dense_mask_methods(backend, family, checkpointing):
    """The model is configured to boost, which `train()` turns off."""
    model = ours(family, with_mca(TVAI, family), backend).train()
    reference = two_pass.install(make_model(family)).train()
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing})
    batches = [labelled(prompts, family) for prompts in PROMPTS[:2]]
    sum(model(**batch).loss for batch in batches).backward()  # two forwards before one backward
    sum(dense_mask_loss(reference, batch, family) for batch in batches).backward()
    torch.testing.assert_close(gradients(model), gradients(reference), atol=1e-4, rtol=1e-4)


def packed(batch):
    """As TRL packs samples: in one row, with no mask, and with positions that start again."""
    real = batch["attention_mask"].bool()
    rest = {name: x[real][None] if x.shape == real.shape else x for name, x in batch.items()}
    del rest["attention_mask"]
    return rest | {"position_ids": (real.cumsum(dim=1) - 1)[real][None]}


@each_backend
@pytest.mark.parametrize(
    ("family", "mca"), [("llava", True), ("gemma3", True), ("gemma3", False), ("llava", False)]
)
def test_packed_samples_equal_the_unpacked_run(backend, family, mca):
    batch, results = labelled(("3I", "I5", "9", "1I2I3"), family), []
    batch["labels"][:, 0] = -100
    for inputs, own_backend in ((packed(batch), backend), (batch, None)):
        model = ours(family, with_mca(TVAI, family) if mca else TVAI, own_backend).train()
        loss = model(**inputs).loss
        loss.backward()
        results.append((loss, gradients(model)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("method", [TVAI, with_mca(TVAI)], ids=["raster", "mca"])
@torch.no_grad()
def test_outside_training_each_packed_sample_has_its_own_boost(method):
    model, batch = ours("llava", method), make_batch("llava", "3I", "I5", "9", side="right")
    expected = model(**batch).logits[batch["attention_mask"].bool()]
    by_starts = packed(batch) | {"position_ids": None}
    by_starts["cu_seq_lens_q"] = torch.tensor([0, 19, 40, 49], dtype=torch.int32)
    for inputs in (packed(batch), by_starts):
        torch.testing.assert_close(model(**inputs).logits[0], expected, atol=1e-4, rtol=0)


def test_thirty_steps_follow_the_dense_mask_methods_loss():
    def curve(model, loss_of):
        optimiser, losses = torch.optim.SGD(model.train().parameters(), lr=0.02), []
        for step in range(30):
            loss = loss_of(model, labelled(PROMPTS[step % 3]))
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            losses.append(loss.detach())
        return torch.stack(losses)

    def own_loss(model, batch):
        return model(**batch).loss

    calm = {"initializer_range": 0.1}  # from larger weights, training amplifies rounding errors
    actual = curve(ours("llava", with_mca(TVAI), **calm), own_loss)
    expected = curve(two_pass.install(make_model("llava", **calm)), dense_mask_loss)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    assert actual[-3:].mean() < 0.9 * actual[:3].mean()
    assert (actual - curve(ours("llava", **calm), own_loss)).abs().max() > 0.02


def test_autocast():
    model, batch = ours("llava", with_mca(TVAI)).train(), labelled(PROMPTS[0])
    exact = model(**batch).loss
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = model(**batch).loss
    loss.backward()
    assert 0 < abs(loss - exact) < 0.05
    assert all(gradient.isfinite().all() for gradient in gradients(model).values())


def test_trainer_with_lora_and_checkpointing_saves_mca(tmp_path):
    lora = peft.LoraConfig(target_modules=r".*language_model.*\.[qkv]_proj")
    model = peft.get_peft_model(ours("llava", with_mca(TVAI)), lora)
    batch = labelled(PROMPTS[0])
    before = dense_mask_loss(two_pass.install(make_model("llava")), batch).item()
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=4,
        learning_rate=0.01,
        logging_steps=1,
        gradient_checkpointing=True,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, lambda _: dict(batch), train_dataset=[{}] * 8)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[0] == pytest.approx(before, abs=1e-3)
    assert losses[-1] < losses[0]
    loaded = peft.PeftModel.from_pretrained(make_model("llava"), tmp_path / "checkpoint-4")
    assert loaded.config.tvai_mca["positions"] == "manhattan"


@pytest.mark.slow
@pytest.mark.skipif(DEVICE != "cpu", reason="runs gloo on the CPU")
def test_two_processes(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    done = subprocess.run(
        [*launch, "--local-addr=127.0.0.1", "-m", "tests.models.two_processes", tmp_path],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-3000:]
