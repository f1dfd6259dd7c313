"""Compiles kernels for real GPUs, without a GPU: every kernel for sm_80, and one of each kind for sm_90.

Triton runs as it would on a GPU, down to a stand-in for its driver. This is a program because Triton must be
imported without its interpreter. Prints a JSON list.
"""

import json
import re
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import longstride as ls
from longstride.backends.triton import TritonBucket, kernels, matrices
from longstride.step import plan_cache
from tests.own_optimizers import Awkward
from tests.rule.test_functions import ELEMENTWISE
from tests.support import build, run, tensors

LAUNCH = kernels.Launch.__call__
launches, compiled = [], {}


def driver_for(capability):
    def launcher(source, metadata):
        def launch(*arguments):
            grid, function, given = arguments[:3], arguments[4], arguments[9:]
            launches.append((grid, function, [a.data_ptr() if torch.is_tensor(a) else a for a in given]))

        return launch

    return SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        launcher_cls=launcher,
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 160 << 10},
            load_binary=lambda *_: (1, object(), 0, 0, 1024),
            unload_module=lambda module: None,
        ),
    )


def launch_both_ways(launch, *first):
    """The direct launch must give the driver what Triton's own would: the same binary, grid and arguments."""
    LAUNCH(launch, *first)
    LAUNCH(launch, *first)
    kernel = launch.kernel[(launch._programs,)](*first, *launch._arguments, **launch._options)
    assert launches[-2] == launches[-1], launch.kernel
    compiled[kernel.hash] = launch.kernel, kernel


def launch_each_kind_of_kernel():
    run(
        optimizer := build("LAMB", tensors([(64, 64)], dtype=torch.bfloat16), "triton", state_dtype="int8"), 1
    )
    (workspace,) = optimizer._stepper.last[0].plan.workspaces
    workspace.control.follow(workspace.buffers.control.clone())
    for shape in [(256, 512), (512, 256), (130, 301)]:
        run(ls.Muon(tensors([shape]), backend="triton"), 1)
    run(Awkward(tensors([(64, 65)]), 0.1, backend="triton", state_dtype="int8"), 1)
    direction = torch.ones(2, 64, 64, dtype=torch.bfloat16)  # As it is on a GPU.
    matrices.cast(direction, direction.half(), matrices.norms(direction))
    matrices.cast(direction.half(), direction)


@ls.optimizer(state={"μ": 0.0})
def EveryFunction(weight, grad, state, *, lr, step):
    for x, y in ((weight, grad), (lr, step)):
        for template in (each for each in ELEMENTWISE if x is weight or "{c}" not in each):
            state.μ += eval(template.format(a="x", b="y", c="x", n="1.5"), {"x": x, "y": y, "torch": torch})
    return weight


def launch_every_rule_and_dtype():
    run(EveryFunction(tensors(), 0.1, backend="triton"), 1)
    for name in (
        "SGD",
        "Adam",
        "AdamW",
        "RMSprop",
        "LARS",
        "LARC",
        "LAMB",
        "NAdam",
        "NovoGrad",
    ):  # The other three come below.
        run(build(name, tensors(), "triton"), 1)
    for dtype in (torch.float64, torch.bfloat16, torch.float16):
        run(build("LAMB", tensors(dtype=dtype), "triton"), 1)
    run(build("RMSprop", tensors(), "triton", centered=True, clip_grad_value=1.0), 1)
    for name, state_dtype in (("AdEMAMix", "int8"), ("Lion", "bfloat16")):
        run(build(name, tensors([(64, 64)]), "triton", state_dtype=state_dtype), 1)
    # Without state there are no step counters, and the list of their addresses is empty.
    run(build("SGD", tensors([(1,)]), "triton", momentum=0.0), 1)

    first, *others = params = tensors(dtype=torch.bfloat16)
    for param in params if hasattr(first, "grad_dtype") else ():
        param.grad_dtype = torch.float32
    differing = {"nesterov": True, "trust_clip": True, "clip_grad_value": 1.0, "momentum_correction": True}
    optimizer = build("LARS", [{"params": [first], **differing}, {"params": others}], "triton")
    for param in params:
        param.grad = torch.ones(param.shape, dtype=getattr(param, "grad_dtype", param.dtype))
    optimizer.step()
    # The same launches again, with what changes between calls: other signals, at addresses that are not aligned.
    optimizer.found_inf, optimizer.grad_scale = torch.zeros(2)[1], torch.ones(2)[1]
    for group in optimizer.param_groups:
        group["max_grad_norm"] = 1.0
    optimizer.step()

    options = {"ns_dtype": "bfloat16", "cautious_decay": True, "momentum_form": "debiased"}
    run(ls.Muon(tensors([(5, 7)]), **options, backend="triton"), 1)

    weights, ones = tensors(), torch.ones(3)
    halves = [weight.detach().bfloat16() for weight in weights]
    ls.ops.multi_lars(ones, ones, ones, ones, backend="triton")
    ls.ops.multi_sgd_(weights, tensors(), ones, ones, buffers=tensors(), momentum=0.9, backend="triton")
    ls.ops.multi_sgd_(halves, tensors(), ones, ones, master_weights=weights, backend="triton")
    ls.ops.clip_grad_norm_(run(build("SGD", tensors(), "portable"), 1), 1.0, backend="triton")


def describe(kernel, binary):
    ptx = binary.asm["ptx"]
    wide = r"\.global[\w.:]*\.(?:v4\.[bfu]32|v2\.[bfu]64)"
    return {
        "name": kernel.__name__,
        "capability": binary.metadata.target.arch,
        "binary_bytes": len(binary.asm["cubin"]),
        "wide_loads": len(re.findall("ld" + wide, ptx)),
        "wide_stores": len(re.findall("st" + wide, ptx)),
        "source_loads": len(re.findall(r"load\(\w+(?<!_codes)_wide", kernel.src)),
        "source_stores": len(re.findall(r"store\(\w+(?<!_codes)_wide", kernel.src)),
        "tensor_cores": "mma" in ptx,
        "atomics": len(re.findall(r"\b(?:atom|red)\.", ptx)),
    }


if __name__ == "__main__":
    kernels.Launch.__call__, TritonBucket.obstacle = launch_both_ways, lambda *_: None
    for capability in (80, 90):
        triton.runtime.driver.set_active(driver_for(capability))
        plan_cache._recent.plans = []
        matrices._convert.cache_clear()
        matrices._measure.cache_clear()
        matrices._triangle.cache_clear()
        launch_each_kind_of_kernel()
        if capability == 80:
            launch_every_rule_and_dtype()
    print(json.dumps([describe(*pair) for pair in compiled.values()]))
