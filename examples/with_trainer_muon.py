"""Train a small Llama with Muon in Hugging Face's Trainer. The same lines serve DDP, FSDP2, DeepSpeed and peft."""

import argparse
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import longstride as ls
from longstride.integrations.transformers import optimizer_factory

STEPS = 24

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path, help="the folder for checkpoints; a run that finds one there resumes")
parser.add_argument("--stop", type=int, default=STEPS, help="stop after this many updates")
args = parser.parse_args()
args.out.mkdir(parents=True, exist_ok=True)

torch.manual_seed(0)
counting = (torch.randint(9, (256, 1)) + torch.arange(6)) % 9
data = [{"input_ids": tokens, "labels": tokens} for tokens in counting]
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=9, **sizes))


class Stop(TrainerCallback):
    def on_step_end(self, _, state, control, **kwargs):
        if state.global_step == args.stop:
            control.should_save = control.should_training_stop = True


settings = TrainingArguments(
    output_dir=args.out,
    max_steps=STEPS,
    learning_rate=0.01,
    warmup_steps=4,
    weight_decay=0.1,
    per_device_train_batch_size=32,
    dataloader_pin_memory=False,
    report_to="none",
)
# With this scale, Muon's steps have the size of AdamW's steps, so one learning rate suits all the groups.
muon = (optimizer_factory(ls.Muon), {"adjust_lr_fn": "match_rms_adamw"})
trainer = Trainer(model, settings, train_dataset=data, optimizer_cls_and_kwargs=muon, callbacks=[Stop])
trainer.train(resume_from_checkpoint=get_last_checkpoint(args.out))
