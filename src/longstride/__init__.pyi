# Built from the optimizers' functions by `python docs/make_stub.py`. Do not edit.
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import ParamsT

from longstride.optim.base import FusedOptimizer, LearningRate
from longstride import mlperf, ops, schedules
from longstride.advice import advise
from longstride.noise import NoiseScale
from longstride.optim.decorator import optimizer
from longstride.optim.groups import param_groups
from longstride.optim.routing import muon_groups
from longstride.scheduler import Scheduler

__version__: str
__all__ = ['LAMB', 'LARC', 'LARS', 'SGD', 'AdEMAMix', 'Adam', 'AdamW', 'Lion', 'Muon', 'NAdam', 'NoiseScale',
    'NovoGrad', 'RMSprop', 'Scheduler', 'advise', 'mlperf', 'muon_groups', 'ops', 'optimizer', 'param_groups',
    'schedules']

class LAMB(FusedOptimizer):
    """Layer-wise adaptive moments: Adam in which each tensor's step is in proportion to its norm.

        m ← β₁·m + (1 − β₁)·g;   v ← β₂·v + (1 − β₂)·g²
        u = (m / (1 − β₁ᵗ)) / (√(v / (1 − β₂ᵗ)) + eps) + weight_decay·w
        q = ‖w‖ / ‖u‖,  or 1 if a norm is 0
        w ← w − lr·q·u

    Args:
        params: Tensors, (name, tensor) pairs, or groups.
        lr: A number, a tensor or a schedule.
        betas: β₁ and β₂.
        eps: Added to the denominator.
        weight_decay: Added to u, unless one of the next two is on.
        decoupled_weight_decay: Shrink the weights directly, before ‖w‖ is taken.
        decay_in_grad: Add the decay to the gradient, before the moments.
        bias_correction: With False, drop both 1 − βᵗ.
        grad_averaging: With False, m ← β₁·m + g.
        adapt: False for a group that gets no trust ratio.
        always_adapt: Give a trust ratio also to groups without weight decay.
        trust_clip: Use min(q, 1) for q.
        min_weight_norm, max_weight_norm: Bounds on the ‖w‖ in q.
        dialect: "optax" or "mxnet" or "timm" or "apex" or "mlperf" or "keras". An option left unset takes the dialect's value.
        maximize: Negate the gradient.
        grad_multiplier: Multiplies every gradient first.
        max_grad_norm: If the norm of all the gradients together is larger, scale them down to it.
        clip_grad_value: Then clamp each element of the gradient to plus or minus this.
        backend: "auto", "portable", "numba" or "triton".
        state_dtype: "float32", or to save memory "bfloat16" or "int8".
        fused_grad_scaler: Take over unscaling and skipping from GradScaler, which then never waits for the device.
        norm_group: In a pipeline, the process group of its stages, over which `max_grad_norm` takes the norm.
    """

    def __init__(
        self, params: ParamsT, lr: LearningRate = ..., *,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999), eps: float = ...,
        weight_decay: float | torch.Tensor = ..., decoupled_weight_decay: bool = ..., decay_in_grad: bool = False,
        bias_correction: bool = True, grad_averaging: bool = True, adapt: bool = True, always_adapt: bool = ...,
        trust_clip: bool = False, min_weight_norm: float | None = None, max_weight_norm: float | None = None,
        maximize: bool = False, grad_multiplier: float = 1.0, max_grad_norm: float | None = ...,
        clip_grad_value: float | None = None, dialect: str = 'optax', backend: str = 'auto',
        state_dtype: str | torch.dtype = 'float32', fused_grad_scaler: bool = False,
        norm_group: dist.ProcessGroup | None = None,
    ) -> None: ...

class LARC(FusedOptimizer):
    """Layer-wise adaptive rate clipping: LARS in which the trust ratio may lower a learning rate, never raise it.

        q = η·‖w‖ / (‖g‖ + λ·‖w‖ + eps),  or 1 if a norm is 0
        d = min(q / lr, 1)·(g + λ·w)

    The weights then descend along d as in `SGD`.

    Args:
        params: Tensors, (name, tensor) pairs, or groups.
        lr: A number, a tensor or a schedule.
        weight_decay, trust_coefficient, eps: λ, η and eps.
        trust_clip: With False, use q in place of min(q / lr, 1), as LARS does.
        momentum, dampening, nesterov, lr_in_momentum, momentum_correction: As in `LARS`.
        adapt, always_adapt, decay_in_norm, skip_zero_norm: As in `LARS`.
        dialect: "apex" or "timm". An option left unset takes the dialect's value.
        maximize: Negate the gradient.
        grad_multiplier: Multiplies every gradient first.
        max_grad_norm: If the norm of all the gradients together is larger, scale them down to it.
        clip_grad_value: Then clamp each element of the gradient to plus or minus this.
        backend: "auto", "portable", "numba" or "triton".
        state_dtype: "float32", or to save memory "bfloat16" or "int8".
        fused_grad_scaler: Take over unscaling and skipping from GradScaler, which then never waits for the device.
        norm_group: In a pipeline, the process group of its stages, over which `max_grad_norm` takes the norm.
    """

    def __init__(
        self, params: ParamsT, lr: LearningRate = ..., *, momentum: float = 0.0,
        weight_decay: float | torch.Tensor = 0.0, trust_coefficient: float = ..., eps: float = 1e-08,
        dampening: float = 0.0, nesterov: bool = False, adapt: bool = True, always_adapt: bool = ...,
        trust_clip: bool = True, decay_in_norm: bool = False, skip_zero_norm: bool = ..., lr_in_momentum: bool = False,
        momentum_correction: bool = False, maximize: bool = False, grad_multiplier: float = 1.0,
        max_grad_norm: float | None = None, clip_grad_value: float | None = None, dialect: str = 'apex',
        backend: str = 'auto', state_dtype: str | torch.dtype = 'float32', fused_grad_scaler: bool = False,
        norm_group: dist.ProcessGroup | None = None,
    ) -> None: ...

class LARS(FusedOptimizer):
    """Layer-wise adaptive rate scaling: SGD in which each tensor's step is in proportion to its norm.

        q = η·‖w‖ / (‖g‖ + λ·‖w‖ + eps),  or 1 if a norm is 0
        d = q·(g + λ·w)

    The weights then descend along d as in `SGD`.

    Args:
        params: Tensors, (name, tensor) pairs, or groups.
        lr: A number, a tensor or a schedule.
        momentum, dampening, nesterov: As in `SGD`.
        weight_decay: λ.
        trust_coefficient: η.
        eps: Added to the denominator of the ratio.
        adapt: False for a group that gets no trust ratio.
        always_adapt: Give a trust ratio also to groups without weight decay.
        trust_clip: Use min(q / lr, 1) for q.
        decay_in_norm: Divide by ‖g + λ·w‖, not by ‖g‖ + λ·‖w‖.
        skip_zero_norm: Where a norm is 0, descend along the bare gradient.
        lr_in_momentum: The buffer holds lr·d, so a new learning rate takes effect gradually.
        momentum_correction: With lr_in_momentum, rescale the buffer when the learning rate changes.
        dialect: "mlperf" or "timm" or "mxnet" or "optax" or "simclr" or "vicreg". An option left unset takes the dialect's value.
        maximize: Negate the gradient.
        grad_multiplier: Multiplies every gradient first.
        max_grad_norm: If the norm of all the gradients together is larger, scale them down to it.
        clip_grad_value: Then clamp each element of the gradient to plus or minus this.
        backend: "auto", "portable", "numba" or "triton".
        state_dtype: "float32", or to save memory "bfloat16" or "int8".
        fused_grad_scaler: Take over unscaling and skipping from GradScaler, which then never waits for the device.
        norm_group: In a pipeline, the process group of its stages, over which `max_grad_norm` takes the norm.
    """

    def __init__(
        self, params: ParamsT, lr: LearningRate = ..., *, momentum: float = ...,
        weight_decay: float | torch.Tensor = ..., trust_coefficient: float = 0.001, eps: float = ...,
        dampening: float = 0.0, nesterov: bool = False, adapt: bool = True, always_adapt: bool = ...,
        trust_clip: bool = False, decay_in_norm: bool = ..., skip_zero_norm: bool = False, lr_in_momentum: bool = ...,
        momentum_correction: bool = ..., maximize: bool = False, grad_multiplier: float = 1.0,
        max_grad_norm: float | None = None, clip_grad_value: float | None = None, dialect: str = 'mlperf',
        backend: str = 'auto', state_dtype: str | torch.dtype = 'float32', fused_grad_scaler: bool = False,
        norm_group: dist.ProcessGroup | None = None,
    ) -> None: ...

class SGD(FusedOptimizer):
    """Stochastic gradient descent with momentum, as a drop-in for `torch.optim.SGD`.

        d = g + weight_decay·w
        b ← d on the first step, afterwards momentum·b + (1 − dampening)·d
        w ← w − lr·b,  or with nesterov, w − lr·(d + momentum·b)

    Args:
        params: Tensors, (name, tensor) pairs, or groups.
        lr: A number, a tensor or a schedule.
        momentum: With 0 there is no buffer.
        dampening: The share of the gradient that is kept out of the buffer.
        weight_decay: Added to the gradient.
        nesterov: Use Nesterov's momentum.
        foreach, fused: Accepted as hints, and ignored.
        differentiable: Must be False.
        dialect: "torch". An option left unset takes the dialect's value.
        maximize: Negate the gradient.
        grad_multiplier: Multiplies every gradient first.
        max_grad_norm: If the norm of all the gradients together is larger, scale them down to it.
        clip_grad_value: Then clamp each element of the gradient to plus or minus this.
        backend: "auto", "portable", "numba" or "triton".
        state_dtype: "float32", or to save memory "bfloat16" or "int8".
        fused_grad_scaler: Take over unscaling and skipping from GradScaler, which then never waits for the device.
        norm_group: In a pipeline, the process group of its stages, over which `max_grad_norm` takes the norm.
    """

    def __init__(
        self, params: ParamsT, lr: LearningRate = 0.001, momentum: float = 0.0, dampening: float = 0.0,
        weight_decay: float | torch.Tensor = 0.0, nesterov: bool = False, *, maximize: bool = False,
        foreach: bool | None = None, differentiable: bool = False, fused: bool | None = None,
        grad_multiplier: float = 1.0, max_grad_norm: float | None = None, clip_grad_value: float | None = None,
        dialect: str = 'torch', backend: str = 'auto', state_dtype: str | torch.dtype = 'float32',
        fused_grad_scaler: bool = False, norm_group: dist.ProcessGroup | None = None,
    ) -> None: ...

class AdEMAMix(FusedOptimizer):
    """AdamW with a second, much slower average of the gradients, for long runs.

        m ← β₁·m + (1 − β₁)·g;   v ← β₂·v + (1 − β₂)·g²;   s ← β₃·s + (1 − β₃)·g
        w ← (1 − lr·weight_decay)·w − lr·(m / (1 − β₁ᵗ) + α·s) / (√(v / (1 − β₂ᵗ)) + eps)

    Args:
        params: Tensors, (name, tensor) pairs, or groups.
        lr: A number, a tensor or a schedule.
        betas: β₁, β₂ and β₃.
        alpha: α, the weight of the slow average.
        t_alpha: α rises linearly from 0 over this many steps.
        t_beta3: The slow average's half-life rises linearly from β₁'s half-life over this many steps.
        eps: Added to the denominator.
        weight_decay: Times lr, the share of each weight that a step removes.
        dialect: "optax". An option left unset takes the dialect's value.
        maximize: Negate the gradient.
        grad_multiplier: Multiplies every gradient first.
        max_grad_norm: If the norm of all the gradients together is larger, scale them down to it.
        clip_grad_value: Then clamp each element of the gradient to plus or minus this.
        backend: "auto", "portable", "numba" or "triton".
        state_dtype: "float32", or to save memory "bfloat16" or "int8".
        fused_grad_scaler: Take over unscaling and skipping from GradScaler, which then never waits for the device.
        norm_group: In a pipeline, the process group of its stages, over which `max_grad_norm` takes the norm.
    """

    def __init__(
        self, params: ParamsT, lr: LearningRate = 0.001,
        betas: tuple[float | torch.Tensor, float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0, t_alpha: float | None = None, t_beta3: float | None = None, eps: float = 1e-08,
        weight_decay: float | torch.Tensor = 0.0, *, maximize: bool = False, grad_multiplier: float = 1.0,
        max_grad_norm: float | None = None, clip_grad_value: float | None = None, dialect: str = 'optax',
        backend: str = 'auto', state_dtype: str | torch.dtype = 'float32', fused_grad_scaler: bool = False,
        norm_group: dist.ProcessGroup | None = None,
    ) -> None: ...

class Adam(FusedOptimizer):
    """Adam, as a drop-in for `torch.optim.Adam`.

        g ← g + weight_decay·w,  or with decoupled_weight_decay, w ← (1 − lr·weight_decay)·w
        m ← β₁·m + (1 − β₁)·g;   v ← β₂·v + (1 − β₂)·g²
        w ← w − lr·(m / (1 − β₁ᵗ)) / (√(v / (1 − β₂ᵗ)) + eps)

    Args:
        params: Tensors, (name, tensor) pairs, or groups.
        lr: A number, a tensor or a schedule.
        betas: β₁ and β₂.
        eps: Added to the denominator.
        weight_decay: Added to the gradient, unless decoupled.
        amsgrad: Divide by the largest v so far.
        decoupled_weight_decay: Shrink the weights directly, as AdamW does.
        foreach, fused, capturable: Accepted as hints, and ignored.
        differentiable: Must be False.
        dialect: "torch". An option left unset takes the dialect's value.
        maximize: Negate the gradient.
        grad_multiplier: Multiplies every gradient first.
        max_grad_norm: If the norm of all the gradients together is larger, scale them down to it.
        clip_grad_value: Then clamp each element of the gradient to plus or minus this.
        backend: "auto", "portable", "numba" or "triton".
        state_dtype: "float32", or to save memory "bfloat16" or "int8".
        fused_grad_scaler: Take over unscaling and skipping from GradScaler, which then never waits for the device.
        norm_group: In a pipeline, the process group of its stages, over which `max_grad_norm` takes the norm.
    """

    def __init__(
        self, params: ParamsT, lr: LearningRate = 0.001,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999), eps: float = 1e-08,
        weight_decay: float | torch.Tensor = 0.0, amsgrad: bool = False, *, foreach: bool | None = None,
        maximize: bool = False, capturable: bool = False, differentiable: bool = False, fused: bool | None = None,
        decoupled_weight_decay: bool = False, grad_multiplier: float = 1.0, max_grad_norm: float | None = None,
        clip_grad_value: float | None = None, dialect: str = 'torch', backend: str = 'auto',
        state_dtype: str | torch.dtype = 'float32', fused_grad_scaler: bool = False,
        norm_group: dist.ProcessGroup | None = None,
    ) -> None: ...

class AdamW(FusedOptimizer):
    """Adam with decoupled weight decay, as a drop-in for `torch.optim.AdamW`.

        w ← (1 − lr·weight_decay)·w
        m ← β₁·m + (1 − β₁)·g;   v ← β₂·v + (1 − β₂)·g²
        w ← w − lr·(m / (1 − β₁ᵗ)) / (√(v / (1 − β₂ᵗ)) + eps)

    Args:
        params: Tensors, (name, tensor) pairs, or groups.
        lr: A number, a tensor or a schedule.
        betas: β₁ and β₂.
        eps: Added to the denominator.
        weight_decay: Times lr, the share of each weight that a step removes.
        amsgrad: Divide by the largest v so far.
        decoupled_weight_decay: With False, this is Adam.
        foreach, fused, capturable: Accepted as hints, and ignored.
        differentiable: Must be False.
        dialect: "torch". An option left unset takes the dialect's value.
        maximize: Negate the gradient.
        grad_multiplier: Multiplies every gradient first.
        max_grad_norm: If the norm of all the gradients together is larger, scale them down to it.
        clip_grad_value: Then clamp each element of the gradient to plus or minus this.
        backend: "auto", "portable", "numba" or "triton".
        state_dtype: "float32", or to save memory "bfloat16" or "int8".
        fused_grad_scaler: Take over unscaling and skipping from GradScaler, which then never waits for the device.
        norm_group: In a pipeline, the process group of its stages, over which `max_grad_norm` takes the norm.
    """

    def __init__(
        self, params: ParamsT, lr: LearningRate = 0.001,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999), eps: float = 1e-08,
        weight_decay: float | torch.Tensor = 0.01, amsgrad: bool = False, *, maximize: bool = False,
        foreach: bool | None = None, capturable: bool = False, differentiable: bool = False, fused: bool | None = None,
        decoupled_weight_decay: bool = True, grad_multiplier: float = 1.0, max_grad_norm: float | None = None,
        clip_grad_value: float | None = None, dialect: str = 'torch', backend: str = 'auto',
        state_dtype: str | torch.dtype = 'float32', fused_grad_scaler: bool = False,
        norm_group: dist.ProcessGroup | None = None,
    ) -> None: ...

class Lion(FusedOptimizer):
    """Steps of a fixed size, in the direction of the momentum's sign. It keeps half of Adam's state.

        w ← (1 − lr·weight_decay)·w − lr·sign(β₁·m + (1 − β₁)·g)
        m ← β₂·m + (1 − β₂)·g

    Args:
        params: Tensors, (name, tensor) pairs, or groups.
        lr: A number, a tensor or a schedule.
        betas: β₁ and β₂.
        weight_decay: Times lr, the share of each weight that a step removes.
        dialect: "timm" or "optax". An option left unset takes the dialect's value.
        maximize: Negate the gradient.
        grad_multiplier: Multiplies every gradient first.
        max_grad_norm: If the norm of all the gradients together is larger, scale them down to it.
        clip_grad_value: Then clamp each element of the gradient to plus or minus this.
        backend: "auto", "portable", "numba" or "triton".
        state_dtype: "float32", or to save memory "bfloat16" or "int8".
        fused_grad_scaler: Take over unscaling and skipping from GradScaler, which then never waits for the device.
        norm_group: In a pipeline, the process group of its stages, over which `max_grad_norm` takes the norm.
    """

    def __init__(
        self, params: ParamsT, lr: LearningRate = 0.0001,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.99),
        weight_decay: float | torch.Tensor = ..., *, maximize: bool = False, grad_multiplier: float = 1.0,
        max_grad_norm: float | None = None, clip_grad_value: float | None = None, dialect: str = 'timm',
        backend: str = 'auto', state_dtype: str | torch.dtype = 'float32', fused_grad_scaler: bool = False,
        norm_group: dist.ProcessGroup | None = None,
    ) -> None: ...

class Muon(FusedOptimizer):
    """Momentum whose matrices are orthogonalised, as a drop-in for `torch.optim.Muon`.

        b ← momentum·b + (1 − momentum)·g;   d = (1 − momentum)·g + momentum·b with nesterov, else b
        X = d / ‖d‖;   ns_steps times:  A = X·Xᵀ;  X ← α·X + (β·A + γ·A²)·X
        w ← (1 − lr·weight_decay)·w − lr·s·X,  where s depends on the matrix's shape

    Embeddings, the output layer and vectors belong in a group with `"rule": "adamw"`: see `muon_groups`.
    A group whose layers store their outputs as columns needs `"transposed": True`, which `muon_groups` sets.
    Under FSDP2 and tensor parallelism each matrix is orthogonalised by one rank.

    Args:
        params: Tensors, (name, tensor) pairs, or groups.
        lr: A number, a tensor or a schedule.
        weight_decay: Times lr, the share of each weight that a step removes.
        momentum: The buffer's decay.
        nesterov: Look one step ahead.
        ns_coefficients: (α, β, γ), or one such triple for each step, of which the last repeats.
        eps: The least that d is divided by. A direction with a smaller norm gives a smaller step.
        ns_steps: How many Newton-Schulz steps to take.
        adjust_lr_fn: s, for r outputs and c inputs: "original" is √max(1, r/c), "match_rms_adamw" is
            0.2·√max(r, c), "spectral_unclamped" is √(r/c), and "unit_rms" is √max(r, c). None is the dialect's.
        ns_dtype: What to iterate in, as a dtype or its name. "auto" takes the fastest way that is at least
            as close to exact arithmetic as the dialect's own.
        momentum_form: "average" as above; "sum" adds g whole; "debiased" corrects the average as Adam does.
        eps_clamp: Divide by max(‖d‖, eps), and not by ‖d‖ + eps.
        safety_factor: Multiplies ‖d‖.
        flatten: True takes a tensor as one matrix of shape[0] rows, as for a convolution. False takes it as
            a stack of matrices in its last two dimensions, as for experts. None flattens four or more
            dimensions, and refuses three.
        row_blocks: Treat blocks of rows as matrices of their own, as for a fused QKV. Either how many equal
            blocks there are, or each block's number of rows. In a transposed group, the blocks are of columns.
        second_moment: NorMuon. Divide X by the root of a running mean square, and then restore its norm.
            "row" keeps a value for each output, and "long" one for each index of the longer side.
        beta2: The decay of that mean square.
        cautious_decay: Decay a weight only where the update also moves it towards zero.
        process_group: Under DDP, the replicas' group, such as `torch.distributed.group.WORLD`. Each rank then
            orthogonalises a share of the matrices. All must have the same gradients, and step together.
        cuda_graph: On a GPU, replay the orthogonalisation from a CUDA graph, which keeps its temporary memory.
        dialect: "torch" or "jordan" or "moonlight" or "timm" or "optax" or "dion". An option left unset takes the dialect's value.
        maximize: Negate the gradient.
        grad_multiplier: Multiplies every gradient first.
        max_grad_norm: If the norm of all the gradients together is larger, scale them down to it.
        clip_grad_value: Then clamp each element of the gradient to plus or minus this.
        backend: "auto", "portable", "numba" or "triton".
        state_dtype: "float32", or to save memory "bfloat16" or "int8".
        fused_grad_scaler: Take over unscaling and skipping from GradScaler, which then never waits for the device.
        norm_group: In a pipeline, the process group of its stages, over which `max_grad_norm` takes the norm.
    """

    def __init__(
        self, params: ParamsT, lr: LearningRate = 0.001, weight_decay: float | torch.Tensor = 0.1,
        momentum: float = 0.95, nesterov: bool = True, ns_coefficients: Sequence[Any] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-07, ns_steps: int = 5, adjust_lr_fn: str | None = None, *,
        process_group: dist.ProcessGroup | None = None, cuda_graph: bool = True, ns_dtype: str | torch.dtype = 'auto',
        momentum_form: str = ..., eps_clamp: bool = ..., safety_factor: float = ..., flatten: bool | None = ...,
        row_blocks: int | Sequence[int] = 1, second_moment: str | None = None, beta2: float = 0.95,
        cautious_decay: bool = False, maximize: bool = False, grad_multiplier: float = 1.0,
        max_grad_norm: float | None = None, clip_grad_value: float | None = None, dialect: str = 'torch',
        backend: str = 'auto', state_dtype: str | torch.dtype = 'float32', fused_grad_scaler: bool = False,
        norm_group: dist.ProcessGroup | None = None,
    ) -> None: ...

class NAdam(FusedOptimizer):
    """Adam with Nesterov's momentum, as a drop-in for `torch.optim.NAdam`.

        g, m and v as in `Adam`;   μₜ = β₁·(1 − ½·0.96^(t·momentum_decay));   Pₜ = μ₁·…·μₜ
        w ← w − lr·(μₜ₊₁·m / (1 − Pₜ₊₁) + (1 − μₜ)·g / (1 − Pₜ)) / (√(v / (1 − β₂ᵗ)) + eps)

    Args:
        params: Tensors, (name, tensor) pairs, or groups.
        lr: A number, a tensor or a schedule.
        betas, eps, weight_decay, decoupled_weight_decay: As in `Adam`.
        momentum_decay: How fast μ rises to β₁. With None, μ is β₁ throughout.
        corrects_ahead: With False, divide m by 1 − Pₜ too, as timm's NAdamW does.
        foreach, capturable: Accepted as hints, and ignored.
        differentiable: Must be False.
        dialect: "torch" or "timm" or "optax". An option left unset takes the dialect's value.
        maximize: Negate the gradient.
        grad_multiplier: Multiplies every gradient first.
        max_grad_norm: If the norm of all the gradients together is larger, scale them down to it.
        clip_grad_value: Then clamp each element of the gradient to plus or minus this.
        backend: "auto", "portable", "numba" or "triton".
        state_dtype: "float32", or to save memory "bfloat16" or "int8".
        fused_grad_scaler: Take over unscaling and skipping from GradScaler, which then never waits for the device.
        norm_group: In a pipeline, the process group of its stages, over which `max_grad_norm` takes the norm.
    """

    def __init__(
        self, params: ParamsT, lr: LearningRate = 0.002,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999), eps: float = 1e-08,
        weight_decay: float | torch.Tensor = 0.0, momentum_decay: float | None = 0.004,
        decoupled_weight_decay: bool = False, *, foreach: bool | None = None, maximize: bool = False,
        capturable: bool = False, differentiable: bool = False, corrects_ahead: bool = ...,
        grad_multiplier: float = 1.0, max_grad_norm: float | None = None, clip_grad_value: float | None = None,
        dialect: str = 'torch', backend: str = 'auto', state_dtype: str | torch.dtype = 'float32',
        fused_grad_scaler: bool = False, norm_group: dist.ProcessGroup | None = None,
    ) -> None: ...

class NovoGrad(FusedOptimizer):
    """Momentum on gradients that are divided by a running mean of their tensor's norm. It keeps half of Adam's state.

        v ← ‖g‖² on the first step, afterwards β₂·v + (1 − β₂)·‖g‖²
        m ← β₁·m + g / (√v + eps) + weight_decay·w;   w ← w − lr·m

    Args:
        params: Tensors, (name, tensor) pairs, or groups.
        lr: A number, a tensor or a schedule.
        betas, eps, amsgrad, decoupled_weight_decay: As in `Adam`.
        weight_decay: Added to the normalised gradient, unless decoupled.
        grad_averaging: Multiply what is added to m by 1 − β₁.
        restart_at_zero: Take ‖g‖² as v whenever v is 0, and not only on the first step.
        dialect: "timm" or "optax". An option left unset takes the dialect's value.
        maximize: Negate the gradient.
        grad_multiplier: Multiplies every gradient first.
        max_grad_norm: If the norm of all the gradients together is larger, scale them down to it.
        clip_grad_value: Then clamp each element of the gradient to plus or minus this.
        backend: "auto", "portable", "numba" or "triton".
        state_dtype: "float32", or to save memory "bfloat16" or "int8".
        fused_grad_scaler: Take over unscaling and skipping from GradScaler, which then never waits for the device.
        norm_group: In a pipeline, the process group of its stages, over which `max_grad_norm` takes the norm.
    """

    def __init__(
        self, params: ParamsT, lr: LearningRate = 0.001, betas: tuple[float | torch.Tensor, float | torch.Tensor] = ...,
        eps: float = ..., weight_decay: float | torch.Tensor = 0.0, grad_averaging: bool = False, amsgrad: bool = False,
        *, decoupled_weight_decay: bool = False, restart_at_zero: bool = ..., maximize: bool = False,
        grad_multiplier: float = 1.0, max_grad_norm: float | None = None, clip_grad_value: float | None = None,
        dialect: str = 'timm', backend: str = 'auto', state_dtype: str | torch.dtype = 'float32',
        fused_grad_scaler: bool = False, norm_group: dist.ProcessGroup | None = None,
    ) -> None: ...

class RMSprop(FusedOptimizer):
    """RMSprop: a drop-in for `torch.optim.RMSprop` and, by dialect, TensorFlow's, Keras's and optax's.

        g ← g + weight_decay·w,  or with decoupled_weight_decay, w ← (1 − lr·weight_decay)·w
        v ← α·v + (1 − α)·g²
        s = v,  or if centered:  m ← α·m + (1 − α)·g;  s = v − m²
        d = g / (√s + eps),  or with eps_in_sqrt, g / √(s + eps)

    The weights then descend along d as in `SGD`.

    Args:
        params: Tensors, (name, tensor) pairs, or groups.
        lr: A number, a tensor or a schedule.
        alpha: α, which TensorFlow calls decay and Keras rho.
        eps: Keeps the denominator from 0.
        weight_decay: Added to the gradient, unless decoupled.
        momentum, dampening, nesterov: As in `SGD`.
        centered: Divide by the standard deviation, not the root mean square.
        eps_in_sqrt: Add eps under the root.
        initial_accumulator: Where v starts. TensorFlow's 1 makes the first steps small.
        lr_in_momentum: The buffer holds lr·d, so a new learning rate takes effect gradually.
        momentum_correction: With lr_in_momentum, rescale the buffer when the learning rate changes.
        decoupled_weight_decay: Shrink the weights directly.
        foreach, fused, capturable: Accepted as hints, and ignored.
        differentiable: Must be False.
        dialect: "torch" or "tensorflow" or "timm" or "keras" or "optax". An option left unset takes the dialect's value.
        maximize: Negate the gradient.
        grad_multiplier: Multiplies every gradient first.
        max_grad_norm: If the norm of all the gradients together is larger, scale them down to it.
        clip_grad_value: Then clamp each element of the gradient to plus or minus this.
        backend: "auto", "portable", "numba" or "triton".
        state_dtype: "float32", or to save memory "bfloat16" or "int8".
        fused_grad_scaler: Take over unscaling and skipping from GradScaler, which then never waits for the device.
        norm_group: In a pipeline, the process group of its stages, over which `max_grad_norm` takes the norm.
    """

    def __init__(
        self, params: ParamsT, lr: LearningRate = 0.01, alpha: float = 0.99, eps: float = 1e-08,
        weight_decay: float | torch.Tensor = 0.0, momentum: float = 0.0, centered: bool = False,
        capturable: bool = False, foreach: bool | None = None, maximize: bool = False, differentiable: bool = False, *,
        fused: bool | None = None, eps_in_sqrt: bool = ..., initial_accumulator: float = ...,
        lr_in_momentum: bool = ..., decoupled_weight_decay: bool = ..., dampening: float = 0.0, nesterov: bool = False,
        momentum_correction: bool = False, grad_multiplier: float = 1.0, max_grad_norm: float | None = None,
        clip_grad_value: float | None = None, dialect: str = 'torch', backend: str = 'auto',
        state_dtype: str | torch.dtype = 'float32', fused_grad_scaler: bool = False,
        norm_group: dist.ProcessGroup | None = None,
    ) -> None: ...
