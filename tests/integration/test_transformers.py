"""`optimizer_factory` inside the real Trainer of transformers."""

import os
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import longstride as ls
from longstride.integrations.transformers import optimizer_factory
from tests import own_optimizers
from tests.integration.test_examples import reset_accelerate
from tests.ranks import folder, on_ranks

STEPS, BATCH, LR, DECAY = 6, 8, 0.02, 0.1
TOKENS = torch.randint(1, 11, (STEPS * BATCH, 6), generator=torch.Generator().manual_seed(0))
OPTIONS = {ls.Muon: {"ns_dtype": "float32"}, ls.LAMB: {}}


def saved_model(place):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "intermediate_size": 17, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=11, initializer_range=0.2, **sizes)).save_pretrained(place)
    return place


def loaded_model(place, *, adapted=False):
    """Under ZeRO's stage 3, this empties the parameters as it loads them."""
    from transformers import LlamaForCausalLM

    model = LlamaForCausalLM.from_pretrained(place)
    if not adapted:
        return model
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    return get_peft_model(
        model, LoraConfig(r=3, target_modules=["q_proj", "up_proj"], modules_to_save=["lm_head"])
    )


def plain_losses(model, kind):
    """A loop of plain torch on whole batches, with Trainer's default schedule and clip."""
    groups = ls.muon_groups(model) if kind is ls.Muon else ls.param_groups(model)
    optimizer = kind(
        groups, lr=ls.schedules.linear(LR, 0.0, steps=STEPS), weight_decay=DECAY, **OPTIONS[kind]
    )
    losses = []
    for batch in TOKENS.split(BATCH):
        optimizer.zero_grad()
        (loss := model(batch, labels=batch).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses


@contextmanager
def trainer_of(make_model, out, factory_and_kwargs, **settings):
    from transformers import Trainer, TrainingArguments

    with mock.patch.dict(os.environ):
        arguments = TrainingArguments(
            out,
            max_steps=STEPS,
            learning_rate=LR,
            weight_decay=DECAY,
            per_device_train_batch_size=BATCH // (dist.get_world_size() if dist.is_initialized() else 1),
            train_sampling_strategy="sequential",
            logging_steps=1,
            save_steps=4,
            dataloader_pin_memory=False,
            disable_tqdm=True,
            **{"use_cpu": True} | settings,
        )
        data = [{"input_ids": row, "labels": row} for row in TOKENS]
        try:
            yield Trainer(
                make_model(), arguments, train_dataset=data, optimizer_cls_and_kwargs=factory_and_kwargs()
            )
        finally:
            reset_accelerate()


def check_against_plain_loop(
    model_place, out, kind, adapted=False, is_as_expected=lambda trainer: True, **settings
):
    """A whole run, and then a run that resumes from the checkpoint in its middle."""
    expected = plain_losses(loaded_model(model_place, adapted=adapted), kind)
    for checkpoint in (None, out / "checkpoint-4"):
        with trainer_of(
            lambda: loaded_model(model_place, adapted=adapted),
            out,
            lambda: (optimizer_factory(kind), OPTIONS[kind]),
            **settings,
        ) as trainer:
            trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
            assert is_as_expected(trainer)
            losses = [each["loss"] for each in trainer.state.log_history if "loss" in each]
            assert losses == pytest.approx(expected, abs=1e-4), (kind, losses, expected)
    assert abs(expected[0] - expected[-1]) > 1e-2


@pytest.mark.parametrize(("kind", "adapted"), [(ls.Muon, False), (ls.Muon, True), (ls.LAMB, True)])
def test_trainer_equals_a_plain_loop(kind, adapted, tmp_path):
    check_against_plain_loop(saved_model(tmp_path / "model"), tmp_path / "out", kind, adapted)


def test_options_go_to_the_groups_or_the_optimizer_and_override_the_arguments(tmp_path):
    model = loaded_model(saved_model(tmp_path), adapted=True)
    arguments = SimpleNamespace(learning_rate=0.5, weight_decay=0.25)  # axolotl passes them like this.

    factory = optimizer_factory(ls.Muon, adamw={"eps": 0.1}, momentum=0.5, lr=0.3)
    muon, head = factory()(model, arguments, momentum=0.7).state_dict()["param_groups"]
    assert (muon["lr"], muon["weight_decay"], muon["momentum"], head["eps"]) == (0.3, 0.25, 0.7, 0.1)
    assert len(muon["params"]) == 8
    assert head["param_names"] == ["base_model.model.lm_head.modules_to_save.default.weight"]

    (group,) = optimizer_factory(torch.optim.AdamW)()(model, arguments, weight_decay=0.0).param_groups
    assert (group["lr"], group["weight_decay"], len(group["params"])) == (0.5, 0.0, 9)

    with pytest.raises(TypeError, match="weight_decay"):
        optimizer_factory(own_optimizers.Awkward)()(model, arguments)
    arguments.weight_decay = 0.0
    assert optimizer_factory(own_optimizers.Awkward)()(model, arguments).defaults["lr"] == 0.5
    with pytest.raises(ValueError, match="lr must be a number"):
        optimizer_factory(ls.LAMB)()(model, lr=ls.schedules.constant(0.1))
    with pytest.raises(TypeError, match="takes an optimizer's class"):
        optimizer_factory("muon")


def on_two_ranks(name, kinds, **options):
    model = saved_model(folder() / "model") if dist.get_rank() == 0 else folder() / "model"
    dist.barrier()
    for index, (kind, adapted) in enumerate(kinds):
        check_against_plain_loop(model, folder() / f"{name}-{index}", kind, adapted, **options)


@on_ranks(2, devices=["cpu"])
def test_under_ddp():
    def is_replicated(trainer):
        return isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)

    on_two_ranks("ddp", [(ls.Muon, False)], is_as_expected=is_replicated)


@on_ranks(2, devices=["cpu"])
def test_under_fsdp2():
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState, PartialState
    from torch.distributed.tensor import DTensor

    def allow_cpu(self, *arguments, fsdp_plugin=None, original=AcceleratorState.__init__, **options):
        """accelerate turns FSDP on only for an accelerator."""
        original(self, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState().distributed_type = DistributedType.FSDP

    def is_sharded(trainer):
        return all(
            isinstance(param, DTensor)
            for group in trainer.optimizer.param_groups
            for param in group["params"]
        )

    with mock.patch.object(AcceleratorState, "__init__", allow_cpu):
        on_two_ranks("fsdp", [(ls.Muon, False), (ls.LAMB, True)], is_as_expected=is_sharded, fsdp=True)
        settings = {"fsdp": True, "fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}}
        on_two_ranks("fsdp-shards", [(ls.Muon, False)], is_as_expected=is_sharded, **settings)


# Trainer turns DeepSpeed off under `use_cpu`, and otherwise accelerate joins the ranks only for an accelerator.
@on_ranks(2, devices=["cpu"])
@mock.patch("accelerate.state.PartialState._prepare_backend", mock.Mock(return_value=("gloo", "MULTI_CPU")))
def test_under_zero():
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    from tests.integration.under_deepspeed import deepspeed

    deepspeed()
    config = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_clipping"), "auto")
    config["zero_optimization"] = {"stage": 3, "reduce_bucket_size": 10**5, "sub_group_size": 300}

    def is_partitioned(trainer):
        return (
            trainer.deepspeed.zero_optimization_stage() == 3 and trainer.model.lm_head.weight.ds_numel == 132
        )

    for kind in OPTIONS:
        on_two_ranks(
            kind.__name__, [(kind, False)], is_as_expected=is_partitioned, deepspeed=config, use_cpu=False
        )
        unset_hf_deepspeed_config()
    with (
        pytest.raises(ValueError, match='a section "optimizer"'),
        trainer_of(
            lambda: loaded_model(folder() / "model"),
            folder(),
            lambda: (optimizer_factory(ls.Muon), {}),
            deepspeed=config | {"optimizer": {"type": "AdamW"}},
            use_cpu=False,
        ),
    ):
        pass
