"""Train a small BERT with LAMB in Hugging Face's Trainer."""

import argparse
from pathlib import Path

import torch
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.trainer_utils import get_last_checkpoint

import longstride as ls

STEPS = 24

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path, help="the folder for checkpoints; a run that finds one there resumes")
parser.add_argument("--stop", type=int, default=STEPS, help="stop after this many updates")
args = parser.parse_args()
args.out.mkdir(parents=True, exist_ok=True)

torch.manual_seed(0)
data = [{"input_ids": tokens, "labels": tokens[0] % 2} for tokens in torch.randint(1, 9, (256, 6))]
config = BertConfig(
    vocab_size=9, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
)
model = BertForSequenceClassification(config)

# Trainer always steps a scheduler, so the schedule goes into one and the optimizer gets a number.
optimizer = ls.LAMB(ls.param_groups(model), lr=0.05, weight_decay=0.01, max_grad_norm=1.0)
schedule = ls.schedules.warmup(ls.schedules.linear(0.05, 0.0, steps=STEPS - 4), steps=4)
scheduler = ls.Scheduler(optimizer, schedule, follow_updates=True)


class Stop(TrainerCallback):
    def on_step_end(self, _, state, control, **kwargs):
        if state.global_step == args.stop:
            control.should_save = control.should_training_stop = True


settings = TrainingArguments(
    output_dir=args.out,
    max_steps=STEPS,
    per_device_train_batch_size=32,
    gradient_accumulation_steps=2,
    max_grad_norm=0.0,  # LAMB clips inside its step.
    dataloader_pin_memory=False,
    report_to="none",
)
trainer = Trainer(model, settings, train_dataset=data, optimizers=(optimizer, scheduler), callbacks=[Stop])
trainer.train(resume_from_checkpoint=get_last_checkpoint(args.out))
