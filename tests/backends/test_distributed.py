"""Runs the checks of `ranks.py` in real processes, one launch for each world size."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("optimizer-ranks")]

ANY_WORLD = [
    "fsdp2_equals_one_process",
    "state_is_sharded_like_its_parameter_and_a_rank_with_only_empty_shards_keeps_count",
    "the_ops_chain_on_shards_equals_lars",
    "zero_redundancy_equals_one_process_and_resumes_and_refuses_a_global_clip",
    "muon_under_fsdp2_equals_one_process",
    "muon_replicas_share_any_number_of_matrices_and_stay_bit_identical",
    "shards_in_8_bits_have_the_bits_of_one_process_also_before_their_first_step",
]
CHECKS = {
    2: [
        *ANY_WORLD,
        "an_overflow_in_one_shard_makes_every_rank_skip",
        "ddp_replicas_stay_bit_identical_whatever_their_threads",
        "a_gradient_that_becomes_a_partial_sum_between_steps_is_added_up",
        "sharded_experts_that_go_idle_equal_one_process",
        "flattened_shards_are_refused",
        "a_pipeline_stage_refuses_max_grad_norm",
        "all_ranks_fall_back_if_one_must_and_one_that_is_late_is_refused",
        "the_noise_scale_under_ddp_is_that_of_linear_regression_and_is_refused_under_fsdp2",
        "saves_a_checkpoint_in_mid_warm_up",
        "muon_saves_a_checkpoint",
        "muon_skips_on_every_rank_and_leaves_idle_matrices_alone",
        "muon_is_timed_on_ranks",
        "replicas_in_8_bits_stay_bit_identical_whatever_their_threads_and_seeds",
        "columns_in_shards_keep_8_bits_if_they_hold_whole_blocks",
        "a_broadcast_that_leaves_out_another_dtypes_entries_is_refused",
        "state_of_every_dtype_is_gathered_and_broadcast",
        "a_whole_state_goes_into_shards_of_any_state_dtype",
        "saves_8_bits",
    ],
    3: [
        *ANY_WORLD,
        "resumes_that_checkpoint_at_another_world_size",
        "muon_resumes_at_another_world_size",
        "resumes_8_bits_at_another_world_size_bit_for_bit",
    ],
    4: [
        "every_placement_in_one_group_takes_one_all_reduce_and_one_for_the_clip",
        "hybrid_sharding_equals_one_process",
        "muon_under_fsdp2_equals_one_process",
        "muon_takes_every_placement_with_balanced_work_and_two_exchanges",
        "muon_makes_a_group_for_a_mesh_that_is_a_part_of_the_world",
        "muon_under_fsdp2_with_tensor_parallelism_equals_one_process",
    ],
}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def outcomes(request, tmp_path_factory):
    folder, device = tmp_path_factory.mktemp("ranks"), request.param

    @cache
    def launch(world):
        if device == "cuda" and torch.cuda.device_count() < world:
            pytest.skip(f"needs {world} CUDA devices")
        if world == 3:
            launch(2)
        torchrun = [
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={world}",
        ]
        command = [sys.executable, "-m", *torchrun, "-m", "tests.backends.ranks", folder, *CHECKS[world]]
        environment = (
            os.environ | {"RANKS_DEVICE": device} | ({"TRITON_INTERPRET": "1"} if device == "cpu" else {})
        )
        done = subprocess.run(
            command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return [json.loads((folder / f"{world}-{rank}.json").read_text()) for rank in range(world)]

    return launch


@pytest.mark.parametrize(("world", "check"), [(world, check) for world in CHECKS for check in CHECKS[world]])
def test_on_every_rank(world, check, outcomes):
    for rank, outcome in enumerate(outcomes(world)):
        assert outcome[check] == "passed", f"rank {rank}: {outcome[check]}"
