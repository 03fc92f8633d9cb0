"""Fine-tune a pretrained language model with LoRA. It needs the transformers extra, and peft.

torchrun --nproc-per-node 2 examples/with_lora.py [book.txt [MODEL]]

The default model is distilgpt2, a download of 350 MB, and the default text is Python's own manual.
Each rank loads the frozen base for itself, so only the adapter's updates cross the link.
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

from thinwire.integrations.transformers import ThinwireCallback

text = (
    Path(sys.argv[1]).read_text() if sys.argv[1:] else " ".join(" ".join(topics.values()).split())
)
name = sys.argv[2] if sys.argv[2:] else "distilbert/distilgpt2"
tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"])
rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, 64, 64)]

set_seed(0)  # The same adapter on every rank, so that it need not be sent either.
base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
settings = TrainingArguments(
    "runs/lora",
    use_cpu=not torch.cuda.is_available(),
    max_steps=30,
    learning_rate=2e-3,
    per_device_train_batch_size=2,
    eval_on_start=True,
    save_strategy="no",
)
callback = ThinwireCallback(ratio=100)
trainer = Trainer(
    model, settings, train_dataset=rows[:-16], eval_dataset=rows[-16:], callbacks=[callback]
)
trainer.train()
before, after = trainer.state.log_history[0]["eval_loss"], trainer.evaluate()["eval_loss"]
trainer.save_model()  # The adapter alone.
sent = callback.sync.stats()["bytes_sent"]
trainer.accelerator.print(f"held-out loss {before:.3f} -> {after:.3f}, {sent / 1e6:.2f} MB sent")
