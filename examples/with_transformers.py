"""Fine-tune distilgpt2, a download of 350 MB, on a text file.

torchrun --nproc-per-node 2 examples/with_transformers.py book.txt [MODEL]
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from thinwire.integrations.transformers import ThinwireCallback

text = Path(sys.argv[1]).read_text()
name = sys.argv[2] if len(sys.argv) > 2 else "distilbert/distilgpt2"
tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"])
rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, 64, 64)]

settings = TrainingArguments(
    "runs/transformers",
    use_cpu=not torch.cuda.is_available(),
    max_steps=20,
    per_device_train_batch_size=2,
    logging_steps=5,
    save_strategy="no",
)
trainer = Trainer(
    AutoModelForCausalLM.from_pretrained(name),
    settings,
    train_dataset=rows[:-16],
    eval_dataset=rows[-16:],
    callbacks=[ThinwireCallback(ratio=100)],
)
trainer.train()
trainer.evaluate()
trainer.save_model()
