"""Tiny models of transformers, timm, torchvision and peft, each with batches as its own library wants them.

    case = MODELS["llama"]
    model, (inputs, labels) = case.build(), case.batch(8)
    case.loss(model, inputs, labels).backward()

Weights and batches come from torch's global generator. Nothing is downloaded, and nothing is dropped out.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

VOCABULARY, LENGTH, CLASSES, IGNORED = 40, 8, 5, -100
PAD, START, END = 0, 1, VOCABULARY - 1


@dataclass(frozen=True)
class Case:
    """One architecture.

    Attributes:
        build: Makes a fresh float32 model in training mode.
        batch: From a number of examples to (inputs, labels). The inputs are a tensor or keyword arguments. The
            labels are a tensor, keyword arguments where the model takes several, or None where it takes none.
        loss: From (model, inputs, labels) to the loss that the model's own library trains it with.
        spans_examples: The model itself computes across a batch, with batch norm or a router's balancing loss.
    """

    build: Callable
    batch: Callable
    loss: Callable
    spans_examples: bool = False


# Batches.


def _tokens(n, length=LENGTH):
    return torch.randint(START + 1, END, (n, length))


def _kept(n, length=LENGTH):
    """Which positions are not padding. Neighbouring examples have different lengths, of at least three."""
    return torch.arange(length) < length - (3 * torch.arange(n) % (length - 2))[:, None]


def _text(n):
    return {"input_ids": _tokens(n).masked_fill(~_kept(n), PAD), "attention_mask": _kept(n).long()}


def _causal(n):
    inputs = _text(n)
    return inputs, inputs["input_ids"].masked_fill(~_kept(n), IGNORED)


def _masked(n):
    chosen = _kept(n) & ((torch.rand(n, LENGTH) < 0.5) | (torch.arange(LENGTH) == 1))
    return _text(n), _tokens(n).masked_fill(~chosen, IGNORED)


def _translation(n):
    return _text(n), _tokens(n, 7).masked_fill(~_kept(n, 7), IGNORED)


def _classes(n):
    return torch.randint(CLASSES, (n,))


def _sentences(n):
    return _text(n), _classes(n)


def _tagged(n):
    return _text(n), torch.randint(CLASSES, (n, LENGTH)).masked_fill(~_kept(n), IGNORED)


def _answers(n):
    return _text(n), {"start_positions": torch.randint(2, (n,)), "end_positions": torch.randint(1, 3, (n,))}


def _sentence_pairs(n):
    inputs, labels = _masked(n)
    return inputs, {"labels": labels, "next_sentence_label": torch.randint(2, (n,))}


def _images(side):
    return lambda n: (torch.randn(n, 3, side, side), _classes(n))


def _pixel_values(n):
    return {"pixel_values": torch.randn(n, 3, 16, 16)}, _classes(n)


def _captions(n):
    tokens = _tokens(n)
    tokens[:, -1] = END
    return {"input_ids": tokens, "pixel_values": torch.randn(n, 3, 16, 16)}, None


# Losses.


def _own_loss(model, inputs, labels):
    if labels is None:
        return model(**inputs, return_loss=True).loss
    return model(**inputs, **(labels if isinstance(labels, dict) else {"labels": labels})).loss


def _cross_entropy(model, inputs, labels):
    return F.cross_entropy(model(inputs), labels)


def _cross_entropy_of_logits(model, inputs, labels):
    """For a model of transformers that takes no labels."""
    return F.cross_entropy(model(**inputs).logits, labels)


def _with_auxiliary_heads(model, inputs, labels):
    """The paper's weight of 0.3. torchvision leaves the loss to its user."""
    main, *auxiliary = (F.cross_entropy(logits, labels) for logits in model(inputs))
    return main + 0.3 * sum(auxiliary)


# Models.

_SPECIAL = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "bos_token_id": START, "eos_token_id": END}
_STACK = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_ENCODER = _SPECIAL | _STACK | {"max_position_embeddings": 20, "initializer_range": 0.2}
_DECODER = _ENCODER | {"num_key_value_heads": 1, "head_dim": 8}
_ROUTED = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
_STATES = _SPECIAL | {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4}
_VISION = _STACK | {"image_size": 16, "patch_size": 8, "initializer_range": 0.2}
_GPT2 = _SPECIAL | {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 20, "initializer_range": 0.2}
_LABELS = {"num_labels": CLASSES}
_TOWERS = {"text_config": _ENCODER | {"num_hidden_layers": 3}, "vision_config": _VISION}
_BART = _SPECIAL | {
    "d_model": 16,
    "max_position_embeddings": 20,
    "init_std": 0.2,
    "decoder_start_token_id": START,
}
_BART |= {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 2, "attention_heads": 2, "ffn_dim": 24}.items()
}
_T5 = _SPECIAL | {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}


def _without_dropout(config):
    for key, value in list(vars(config).items()):
        if hasattr(value, "to_dict"):
            _without_dropout(value)
        elif "drop" in key and (isinstance(value, float) or key == "classifier_dropout"):
            setattr(config, key, 0.0)
    return config


def _transformers(name, batch, options, loss=_own_loss, spans_examples=False):
    def build():
        import transformers

        model_class = getattr(transformers, name)
        return model_class(_without_dropout(model_class.config_class(**options))).train()

    return Case(build, batch, loss, spans_examples)


def _timm(name, side, spans_examples=False, **options):
    def build():
        import timm

        return timm.create_model(name, num_classes=CLASSES, **options).train()

    return Case(build, _images(side), _cross_entropy, spans_examples)


def _torchvision(make, side, loss=_cross_entropy, spans_examples=False):
    def build():
        from torchvision import models

        return make(models).train()

    return Case(build, _images(side), loss, spans_examples)


def _torchvision_vit(models):
    model = models.VisionTransformer(16, 8, 2, 2, 16, 24, num_classes=CLASSES)
    nn.init.normal_(model.heads.head.weight)  # A head of zeros gives no other layer a gradient.
    return model


def _googlenet(models):
    """GoogLeNet with a sixteenth of its channels, since its widths are no options."""
    from torchvision.models.googlenet import BasicConv2d, Inception, InceptionAux

    def convolution(inputs, outputs, **options):
        return BasicConv2d(inputs if inputs == 3 else inputs // 16, outputs // 16, **options)

    def inception(inputs, *widths):
        return Inception(inputs, *widths, conv_block=convolution)

    def auxiliary(inputs, classes, dropout):
        head = InceptionAux(inputs, classes, conv_block=convolution, dropout=dropout)
        head.fc1, head.fc2 = nn.Linear(128, 16), nn.Linear(16, classes)
        return head

    blocks = [convolution, inception, auxiliary]
    model = models.GoogLeNet(CLASSES, init_weights=False, blocks=blocks, dropout=0.0, dropout_aux=0.0)
    model.fc = nn.Linear(64, CLASSES)
    return model


def _lora(case, **options):
    def build():
        peft = pytest.importorskip("peft")
        # By default one factor starts at zero, which leaves the other without a gradient.
        return peft.get_peft_model(
            case.build(), peft.LoraConfig(r=4, init_lora_weights=False, **options)
        ).train()

    return replace(case, build=build)


MODELS: dict[str, Case] = {
    # Causal.
    "gpt2": _transformers("GPT2LMHeadModel", _causal, _GPT2),
    "llama": _transformers("LlamaForCausalLM", _causal, _DECODER),
    "gemma2": _transformers("Gemma2ForCausalLM", _causal, _DECODER | {"final_logit_softcapping": 2.0}),
    "opt": _transformers("OPTForCausalLM", _causal, _ENCODER | {"ffn_dim": 24, "word_embed_proj_dim": 12}),
    "gpt_neox": _transformers("GPTNeoXForCausalLM", _causal, _ENCODER),
    "bloom": _transformers(
        "BloomForCausalLM", _causal, _SPECIAL | {"hidden_size": 16, "n_layer": 2, "n_head": 2}
    ),
    # Masked.
    "bert": _transformers("BertForMaskedLM", _masked, _ENCODER),
    "roberta": _transformers("RobertaForMaskedLM", _masked, _ENCODER),
    "modernbert": _transformers(
        "ModernBertForMaskedLM", _masked, _ENCODER | {"cls_token_id": START, "sep_token_id": END}
    ),
    # Encoder and decoder.
    "t5": _transformers("T5ForConditionalGeneration", _translation, _T5 | {"decoder_start_token_id": PAD}),
    "bart": _transformers("BartForConditionalGeneration", _translation, _BART),
    # Experts, with their routers' balancing losses.
    "mixtral": _transformers(
        "MixtralForCausalLM", _causal, _DECODER | _ROUTED | {"num_local_experts": 4}, spans_examples=True
    ),
    "qwen2_moe": _transformers(
        "Qwen2MoeForCausalLM",
        _causal,
        _DECODER
        | _ROUTED
        | {"num_experts": 4, "moe_intermediate_size": 12, "shared_expert_intermediate_size": 24},
        spans_examples=True,
    ),
    "gpt_oss": _transformers(
        "GptOssForCausalLM", _causal, _DECODER | _ROUTED | {"num_local_experts": 4}, spans_examples=True
    ),
    # State spaces.
    "mamba": _transformers("MambaForCausalLM", _causal, _STATES | {"time_step_rank": 2}),
    "mamba2": _transformers(
        "Mamba2ForCausalLM",
        _causal,
        _STATES | {"num_heads": 4, "head_dim": 8, "n_groups": 1, "chunk_size": 4},
    ),
    # Classes of sentences and of tokens, and answers.
    "bert_sentences": _transformers("BertForSequenceClassification", _sentences, _ENCODER | _LABELS),
    "roberta_sentences": _transformers("RobertaForSequenceClassification", _sentences, _ENCODER | _LABELS),
    "llama_sentences": _transformers("LlamaForSequenceClassification", _sentences, _DECODER | _LABELS),
    "bert_tokens": _transformers("BertForTokenClassification", _tagged, _ENCODER | _LABELS),
    "bert_answers": _transformers("BertForQuestionAnswering", _answers, _ENCODER),
    # Images.
    "vit": _transformers("ViTForImageClassification", _pixel_values, _VISION | _LABELS),
    "timm_vit": _timm("test_vit", 16, img_size=16, patch_size=8, embed_dim=16, depth=2),
    "timm_convnext": _timm("test_convnext", 32, dims=(8, 8, 16, 16), depths=(1, 1, 1, 1), ls_init_value=0.5),
    "timm_swin": _timm(
        "swin_tiny_patch4_window7_224",
        16,
        img_size=16,
        window_size=2,
        embed_dim=8,
        depths=(2, 1),
        num_heads=(2, 2),
        drop_path_rate=0.0,
    ),
    "timm_resnet": _timm(
        "test_resnet", 32, spans_examples=True, channels=(8, 8, 8, 16), zero_init_last=False
    ),
    "torchvision_vit": _torchvision(_torchvision_vit, 16),
    "torchvision_shufflenet": _torchvision(
        lambda models: models.ShuffleNetV2([1, 2, 1], [4, 8, 8, 16, 16], CLASSES), 64, spans_examples=True
    ),
    # Several heads.
    "bert_pretraining": _transformers("BertForPreTraining", _sentence_pairs, _ENCODER),
    "deit_teacher": _transformers(
        "DeiTForImageClassificationWithTeacher", _pixel_values, _VISION | _LABELS, _cross_entropy_of_logits
    ),
    "timm_deit": _timm(
        "deit_tiny_distilled_patch16_224", 16, img_size=16, patch_size=8, embed_dim=16, depth=2, num_heads=2
    ),
    "googlenet": _torchvision(_googlenet, 64, _with_auxiliary_heads, spans_examples=True),
    # Two towers. Their losses couple the examples of a batch.
    "clip": _transformers("CLIPModel", _captions, _TOWERS | {"projection_dim": 12}),
    "siglip": _transformers("SiglipModel", _captions, _TOWERS),
}
MODELS |= {
    "lora_llama": _lora(MODELS["llama"], task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"]),
    "lora_embedding_and_head": _lora(
        MODELS["llama"], task_type="CAUSAL_LM", target_modules=["embed_tokens", "up_proj", "lm_head"]
    ),
    "lora_gpt2": _lora(MODELS["gpt2"], task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True),
    "lora_bert_sentences": _lora(MODELS["bert_sentences"], task_type="SEQ_CLS", target_modules=["query"]),
}
