"""Loops whose model learns outside the optimizer, or changes its structure."""

from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
lazy import datasets
lazy import peft
lazy import tokenizers
lazy import transformers
lazy import trl

from tests.real_loops.running import MIDDLE, PATIENCE, STEPS, Loop, flat, mlp
from tests.real_loops.stepping import sgd
lazy from thinwire.integrations.transformers import ThinwireCallback


class BatchNorm(Loop):
    own_buffers = True

    def build(self):
        return mlp(nn.BatchNorm1d(128))


class SpectralNorm(Loop):
    def build(self):
        parametrizations.spectral_norm((model := mlp())[0])
        return model


class Codebook(Loop):
    class Quantiser(nn.Module):
        """Its codes follow the inputs that are nearest to them, in the forward pass."""

        def __init__(self):
            super().__init__()
            self.register_buffer("codes", torch.randn(16, 2) / 2)

        def forward(self, x):
            pairs = x.detach().view(-1, 2)
            # Soft, so that rounding cannot flip a choice.
            near = (-8 * (pairs[:, None] - self.codes).square().sum(2)).softmax(1)
            coded = (near @ self.codes).view_as(x)
            if self.training:
                self.codes.lerp_(near.T @ pairs / near.sum(0)[:, None], 0.2)
            return x + (coded - x).detach()

    def build(self):
        return mlp(self.Quantiser())


class Pruning(Loop):
    def restructure(self):
        prune.l1_unstructured(self.model[0], "weight", 0.3)

    def step(self, step):
        if step == 10:
            self.restructure()
        super().step(step)

    def end(self):
        prune.remove(self.model[0], "weight")


class Parametrized(Loop):
    resumes_exactly = False  # The tensors are then in another order.

    def restructure(self):
        parametrize.register_parametrization(self.model[2], "weight", nn.Tanh())
        self.wrap()

    def step(self, step):
        if step == 10:
            self.restructure()
        super().step(step)


class Unfreezing(Loop):
    resumes_exactly = False  # The tensors are then in another order.

    def optimize(self):
        self.model[0].requires_grad_(False)
        return [sgd(self.model[2].parameters())]

    def restructure(self):
        self.optimizers[0].add_param_group({"params": self.model[0].weight.requires_grad_()})
        self.wrap()

    def step(self, step):
        if step == 10:
            self.restructure()
        if step == 24:
            self.optimizers[0].add_param_group({"params": self.model[0].bias.requires_grad_()})
            self.wrap()
        super().step(step)


class NewHead(Loop):
    """A layer is replaced by a new one, and the optimizer with it."""

    resumes_exactly = False  # The old layer's tensors are then gone from the rounds.

    def restructure(self):
        self.model[2] = nn.Linear(128, 8)
        self.optimizers = self.optimize()
        self.wrap()

    def step(self, step):
        if step == 8:
            torch.manual_seed(step)
            self.restructure()
        super().step(step)


class Lora(Loop):
    needs = ("peft",)
    writes, apart = True, 1e-6  # Rounding stays in the frozen base, which is not sent for that.

    def build(self):
        return peft.get_peft_model(mlp(), peft.LoraConfig(r=8, target_modules=["0", "2"]))

    def optimize(self):
        return [sgd([p for p in self.model.parameters() if p.requires_grad], 0.3)]

    @contextmanager
    def scoring(self):
        self.model.merge_adapter()
        yield
        self.model.unmerge_adapter()


class SupervisedFineTuning(Loop):
    """TRL's trainer, which has its own loop and its own checkpoints."""

    needs = ("trl",)

    @classmethod
    def run(cls, ratio, folder, resume=False):
        torch.manual_seed(dist.get_rank() + 2 * resume)
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes)
        model, report = transformers.LlamaForCausalLM(config), {"held": {}, "shared": {}}
        words = tokenizers.models.WordLevel({str(i): i for i in range(16)}, "0")
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="2"
        )
        rows = [{"input_ids": [3 + (i + j) % 13 for j in range(3 + i % 8)]} for i in range(64)]

        @torch.no_grad()
        def score():
            tokens = torch.arange(3, 16)[None]
            return model(tokens, labels=tokens).loss.item()

        class Watch(transformers.TrainerCallback):
            def on_train_begin(self, *_, **__):
                report.update({"first": flat(model.parameters()), "first loss": score()})

            def on_step_end(self, args, state, *_, **__):
                if state.global_step % 7 == 0:
                    report["held"][state.global_step] = flat(model.state_dict().values())

        settings = trl.SFTConfig(
            folder,
            use_cpu=True,
            bf16=False,
            max_steps=STEPS,
            save_steps=MIDDLE,
            per_device_train_batch_size=4,
            optim="sgd",
            learning_rate=0.3,
            max_grad_norm=0,
            disable_tqdm=True,
        )
        callbacks = [Watch(), ThinwireCallback(ratio=ratio, **PATIENCE)] if ratio else [Watch()]
        data = datasets.Dataset.from_list(rows)
        trainer = trl.SFTTrainer(
            model, settings, train_dataset=data, processing_class=tokenizer, callbacks=callbacks
        )
        trainer.train(f"{folder}/checkpoint-{MIDDLE}" if resume else None)
        report |= {"scored": report["held"], "buffers": torch.zeros(0)}
        return report | {"final": flat(model.parameters()), "loss": score()}
