"""A profile as text, and the one change that is most likely to help."""

from longstride.profiling.measuring import Profile
from longstride.profiling.trace import DATA, EXCHANGE, OPTIMIZER
from longstride.train.distributed.strategies import STRATEGIES
from longstride.train.recipe.keys import Recipe
from longstride.train.run import Run
from longstride.train.update.optimizer import fused_base

# The data, the exchange or the optimizer gets advice only if it takes more than this share of an update.
_LARGE_SHARE = 0.15
_NEARLY_FULL = 0.92


def lines(profile: Profile) -> list[str]:
    total, memory = profile.seconds_per_update, sum(profile.memory_bytes.values())
    whose = "" if profile.world_size == 1 else f" on rank 0 of {profile.world_size}"
    rows = [
        f"Time of an update{whose}: {1e3 * total:,.1f} ms, over {profile.timed_updates} updates on {profile.device}"
    ]
    for phase, seconds in profile.seconds.items():
        if seconds is None:
            rows.append(f"  {phase:<24} not measured, as the other ranks are pretended")
        else:
            rows.append(f"  {phase:<24}{1e3 * seconds:>10,.1f} ms {seconds / total:>6.0%}")
    if profile.world_size > 1:
        rows.append(
            f"Sent in an update: {_size(profile.bytes_sent)}, or {_per_weight(profile):.2f} bytes for each weight"
        )
    mfu = "MFU is given only for known cards" if profile.mfu is None else f"MFU {profile.mfu:.1%}"
    rows.append(
        f"Computed in an update: {profile.flops / 1e9:,.3f} GFLOP, at {profile.flops / total / 1e9:,.1f} GFLOP/s; {mfu}"
    )
    if profile.device_bytes is None:
        process = f"the whole process took {_size(profile.process_bytes)}"
    else:
        process = f"torch reserved {_size(profile.process_bytes)} of the card's {_size(profile.device_bytes)}"
    rows.append(f"Peak memory of tensors{whose}: {_size(memory)}; {process}")
    rows += [
        f"  {holder:<24}{_size(size):>13} {size / memory:>6.0%}"
        for holder, size in profile.memory_bytes.items()
    ]
    return rows


def advise(profile: Profile, run: Run) -> str:
    recipe = run.recipe
    if profile.device_bytes and sum(profile.memory_bytes.values()) > _NEARLY_FULL * profile.device_bytes:
        return advise_on_memory(recipe, profile.world_size)
    phase = max((DATA, EXCHANGE, OPTIMIZER), key=lambda each: profile.seconds[each] or 0)
    if (share := (profile.seconds[phase] or 0) / profile.seconds_per_update) > _LARGE_SHARE:
        change = {DATA: _for_data, EXCHANGE: _for_exchange, OPTIMIZER: _for_optimizer}[phase](run)
        return f"The {phase} takes {share:.0%} of an update. {change}"
    return f"The forward and backward passes set the pace. {_for_passes(run, profile)}"


def advise_on_memory(recipe: Recipe, world_size: int) -> str:
    changes = ["Lower micro_batch_size"]
    if not recipe.activation_checkpointing:
        changes.append("set activation_checkpointing = true")
    if world_size > 1 and not STRATEGIES[recipe.strategy].frees_blocks:
        changes.append('set strategy = "fsdp"')
    elif recipe.shard_size is not None:
        changes.append("raise shard_size")
    return f"The device's memory is full, or nearly so. {', or '.join(changes)}."


def _for_data(run: Run) -> str:
    if not run.micro_batches.can_use_workers():
        return "It is in memory already, so fetch more of it at once, with a larger batch_size or micro_batch_size."
    return f"Raise workers, which is {run.recipe.workers}, if the node has cores to spare."


def _for_exchange(run: Run) -> str:
    recipe, cluster = run.recipe, run.cluster
    if STRATEGIES[recipe.strategy].frees_blocks:
        return 'If a rank has room for the whole weights and gradients, set strategy = "zero2".'
    has_nodes = cluster.local_world_size < cluster.world_size
    if run.passes.strategy.shards_weights and recipe.shard_size is None and has_nodes:
        return 'Set shard_size = "node", so that only gradients travel between the nodes.'
    if recipe.reduce_dtype == "float32":
        return 'Set reduce_dtype = "bfloat16", which halves the bytes of the gradients.'
    return "Raise batch_size, so that a rank computes more for each exchange."


def _for_optimizer(run: Run) -> str:
    if fused_base(run.recipe.optimizer) is None:
        return "Try a built-in optimizer, whose step is fused."
    if run.cluster.world_size > 1 and not run.passes.strategy.shards_weights:
        return 'Set strategy = "zero2", so that each rank steps only its shard.'
    return "Raise batch_size, so that a step serves more examples."


def _for_passes(run: Run, profile: Profile) -> str:
    recipe, is_gpu = run.recipe, profile.device_bytes is not None
    has_room = profile.device_bytes is not None and 2 * profile.process_bytes < profile.device_bytes
    if is_gpu and not run.passes.task.computes_in_16_bits:
        return 'Set precision = "auto", which computes in 16 bits.'
    if recipe.activation_checkpointing and (has_room or not is_gpu):
        return "If the memory allows, set activation_checkpointing = false, which saves a forward pass."
    if has_room and run.micro_batches.splitter.passes(run.timeline.batch_size) > 1:
        return "Raise micro_batch_size, since over half of the card's memory is free."
    if not recipe.compile:
        return "Try compile = true."
    return "Use more ranks."


def _per_weight(profile: Profile) -> float:
    return profile.bytes_sent / profile.weights


def _size(count: float) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.2f} MiB"
