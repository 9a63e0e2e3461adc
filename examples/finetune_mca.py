"""Fine-tune SmolVLM with LoRA and MCA on a COCO-format folder; save, reload and caption.

python examples/finetune_mca.py COCO_FOLDER OUTPUT_FOLDER
"""

import argparse
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, Trainer, TrainingArguments

import tvai_mca
from tvai_mca.eval.coco import Coco
from tvai_mca.eval.pictures import load_picture

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("coco", type=Path)
parser.add_argument("output", type=Path)
parser.add_argument("--split")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--batch-size", type=int, default=2)
options = parser.parse_args()

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
processor = AutoProcessor.from_pretrained(NAME, do_image_splitting=False)
request = [{"type": "image"}, {"type": "text", "text": "Write a short caption."}]
prompt = processor.apply_chat_template(
    [{"role": "user", "content": request}], add_generation_prompt=True
)
coco = Coco(options.coco, options.split)
pairs = [(coco.files[image], text) for image, texts in coco.captions.items() for text in texts]


def encode(files: list[str], texts: list[str]) -> Any:
    images = [[load_picture(coco.path(name))] for name in files]
    return processor(
        images=images, text=texts, padding=True, padding_side="right", return_tensors="pt"
    )


def collate(batch: list[tuple[str, str]]) -> Any:
    texts = [f"{prompt} {text.strip()}<end_of_utterance>" for _, text in batch]
    inputs = encode([name for name, _ in batch], texts)
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    labels[:, :prompt_length] = -100  # learn the captions only
    return {**inputs, "labels": labels}


sample = encode([pairs[0][0]], [prompt])
prompt_length = sample["input_ids"].shape[1]

model = AutoModelForImageTextToText.from_pretrained(
    NAME, attn_implementation="tvai_triton", dtype=torch.float32
)
tvai_mca.configure(model, positions="manhattan")
model = peft.get_peft_model(model, peft.LoraConfig(target_modules=r".*text_model.*\.[qv]_proj"))
arguments = TrainingArguments(
    str(options.output),
    max_steps=options.steps,
    per_device_train_batch_size=options.batch_size,
    learning_rate=1e-3,
    logging_steps=5,
    bf16=torch.cuda.is_available(),
    remove_unused_columns=False,
    save_strategy="no",
    report_to=[],
)
Trainer(model, arguments, data_collator=collate, train_dataset=pairs).train()
model.save_pretrained(options.output)
processor.save_pretrained(options.output)

# The adapter remembers MCA, and switches a stock model to it.
stock = AutoModelForImageTextToText.from_pretrained(NAME, dtype=torch.float32)
reloaded = peft.PeftModel.from_pretrained(stock, options.output).to(model.device)
tokens = reloaded.generate(**sample.to(model.device), max_new_tokens=30)[0, prompt_length:]
print("positions:", tvai_mca.configure(reloaded).positions)
print("caption:", processor.decode(tokens, skip_special_tokens=True).strip())
