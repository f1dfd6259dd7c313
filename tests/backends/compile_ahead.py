"""Compiles, for the GPUs named as arguments, every kernel that a range of steps launches. Needs no GPU.

It runs as a program because Triton must be imported without its interpreter. Prints a JSON list.
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import longstride as ls
import longstride.backends.triton as fused
from longstride.backends.triton import kernels
from tests.support import RECIPES, build, run, tensors

POINTERS = {torch.float64: "*fp64", torch.float32: "*fp32", torch.int64: "*i64", torch.int32: "*i32"}
launched = {}


def note_launch(kernel, programs, *arguments):
    signature, constants = {}, {}
    for param, value in zip(kernel.params, arguments, strict=True):
        if param.is_constexpr or value is None:
            signature[param.name], constants[param.name] = "constexpr", value
        else:
            signature[param.name] = POINTERS[value.dtype] if isinstance(value, torch.Tensor) else "i32"
    launched[kernel, str(signature)] = (kernel, signature, constants)


def take_steps():
    for name in RECIPES:
        run(build(name, tensors(), "triton"), 1)
    for dtype in (torch.float64, torch.bfloat16, torch.float16):
        run(build("LAMB", tensors(dtype=dtype), "triton"), 1)
    run(build("RMSprop", tensors(), "triton", centered=True, clip_grad_value=1.0), 1)

    first, *others = params = tensors(dtype=torch.bfloat16)
    for param in params if hasattr(first, "grad_dtype") else ():
        param.grad_dtype = torch.float32
    differing = {"nesterov": True, "trust_clip": True, "clip_grad_value": 1.0, "momentum_correction": True}
    optimizer = build("LARS", [{"params": [first], **differing}, {"params": others}], "triton")
    optimizer.found_inf, optimizer.grad_scale = torch.zeros(()), torch.ones(())
    for param in params:
        param.grad = torch.ones(param.shape, dtype=getattr(param, "grad_dtype", param.dtype))
    optimizer.step()

    weights, ones = tensors(), torch.ones(3)
    halves = [weight.detach().bfloat16() for weight in weights]
    ls.ops.multi_lars(ones, ones, ones, ones, backend="triton")
    ls.ops.multi_sgd_(weights, tensors(), ones, ones, buffers=tensors(), momentum=0.9, backend="triton")
    ls.ops.multi_sgd_(halves, tensors(), ones, ones, master_weights=weights, backend="triton")
    ls.ops.clip_grad_norm_(run(build("SGD", tensors(), "portable"), 1), 1.0, backend="triton")


def describe(kernel, signature, constants, capability):
    source, target = ASTSource(kernel, signature, constants), GPUTarget("cuda", capability, 32)
    compiled = triton.compile(source, target=target, options=kernels.OPTIONS)
    ptx = compiled.asm["ptx"]
    wide = r"\.global[\w.:]*\.(?:v4\.[bfu]32|v2\.[bfu]64)"
    return {
        "name": kernel.__name__,
        "capability": capability,
        "binary_bytes": len(compiled.asm["cubin"]),
        "wide_loads": len(re.findall("ld" + wide, ptx)),
        "wide_stores": len(re.findall("st" + wide, ptx)),
        "source_loads": len(re.findall(r"load\(\w+_wide", kernel.src)),
        "source_stores": len(re.findall(r"store\(\w+_wide", kernel.src)),
        "atomics": len(re.findall(r"\b(?:atom|red)\.", ptx)),
    }


if __name__ == "__main__":
    kernels.launch, fused.obstacle = note_launch, lambda *_: None
    take_steps()
    targets = [int(argument) for argument in sys.argv[1:]]
    print(json.dumps([describe(*launch, target) for launch in launched.values() for target in targets]))
