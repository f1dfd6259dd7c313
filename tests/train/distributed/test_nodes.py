"""Which ranks share a node, and which GPU each rank takes. The GPUs are stand-ins, and the ranks are real."""

import json

import pytest

from longstride.train.distributed.nodes import HostInfo, node_of
from tests.processes import finish_all, start_ranks

NONE = [None] * 4


@pytest.mark.parametrize(
    ("hosts", "local_ranks", "sizes", "expected"),
    [
        ("abab", NONE, NONE, [(0, 2, 0), (0, 2, 0), (1, 2, 1), (1, 2, 1)]),
        ("aaaa", [0, 1, 0, 1], [2] * 4, [(0, 2, 0), (1, 2, 1), (0, 2, 0), (1, 2, 1)]),
        ("aaab", [2, 1, 0, 0], NONE, [(2, 3, 2), (1, 3, 1), (0, 3, 0), (0, 1, 0)]),
        ("aabb", [0, 0, 2, 3], NONE, [(0, 2, 0), (1, 2, 0), (0, 2, 2), (1, 2, 3)]),
        ("aabb", [0, 1, 0, 1], [1] * 4, [(0, 2, 0), (1, 2, 1), (0, 2, 0), (1, 2, 1)]),
        ("aabb", [1, *NONE[1:]], [4, *NONE[1:]], [(0, 2, 0), (1, 2, 1), (0, 2, 0), (1, 2, 1)]),
    ],
    ids=["nothing", "two launchers on a host", "no size", "only GPUs", "a wrong size", "one rank only"],
)
def test_a_ranks_place_on_its_node_from_what_launchers_have_said(hosts, local_ranks, sizes, expected):
    infos = list(map(HostInfo, hosts, [""] * 4, local_ranks, sizes))
    assert [node_of(rank, infos)[:3] for rank in range(4)] == expected


def test_machines_with_the_same_name_are_different_nodes():
    infos = [HostInfo("localhost", boot_id, None, None) for boot_id in "ab"]
    assert node_of(1, infos) == (0, 1, 0, [1])


# A case has, for each rank, the GPUs that it sees and its current GPU. Then it has the differences from a healthy job
# over NCCL. The outcome is each rank's GPU or error, and its warnings.
WITH_GPUS = """
import json, os, sys, warnings, pytest, torch, torch.distributed as dist
from types import SimpleNamespace
from longstride.train.distributed import gpus
from longstride.train.distributed.joining import join_ranks
from longstride.train.support.errors import TrainingError

del os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"]
dist.init_process_group("gloo")
rank, outcomes, all_reduce, ones = dist.get_rank(), {}, dist.all_reduce, torch.ones
for name, (seen, current, special) in json.loads(sys.argv[1]).items():
    def reduce(tensor, **options):
        if not options and special.get("nccl_fails"):
            raise dist.DistBackendError("Cuda failure 101 'invalid device ordinal'")
        return all_reduce(tensor, **options)

    chosen = []
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch.setattr(torch.cuda, "device_count", lambda: len(seen[rank]))
        patch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=seen[rank][index]))
        patch.setattr(torch.cuda, "current_device", lambda: current[rank])
        patch.setattr(torch.cuda, "set_device", chosen.append)
        patch.setattr(torch, "ones", lambda shape, device: ones(shape))
        patch.setattr(dist, "all_reduce", reduce)
        patch.setattr(gpus, "_count_in_driver", lambda: special.get("in_driver", 8))
        if not special.get("gloo"):
            patch.setattr(dist, "get_backend_config", lambda: "cuda:nccl")
        try:
            with join_ranks("cuda", 600) as cluster:
                assert chosen == [cluster.device.index]
                outcome = seen[rank][cluster.device.index]
        except TrainingError as error:
            outcome = str(error)
    outcomes[name] = [outcome, " ".join(str(each.message) for each in caught)]
print("outcomes:", json.dumps(outcomes))
"""
CASES = {
    "nothing selected": (["AB", "AB"], [0, 0], {"nccl_fails": True}),
    "selected": (["ABC", "ABC"], [2, 0], {}),
    "own GPU": (["A", "B"], [0, 0], {}),
    "two own GPUs": (["AB", "CD"], [0, 0], {}),
    "too few": (["A", "A"], [0, 0], {}),
    "same selected": (["AB", "AB"], [1, 1], {}),
    "shared over gloo": (["A", "A"], [0, 0], {"gloo": True}),
    "hidden and slow": (["A", "B"], [0, 0], {"in_driver": 1}),
    "hidden and broken": (["A", "B"], [0, 0], {"in_driver": 1, "nccl_fails": True}),
}


@pytest.fixture(scope="module")
def outcomes():
    outputs = finish_all(start_ranks(2, "-c", WITH_GPUS, json.dumps(CASES)))
    by_rank = [json.loads(output.split("outcomes:")[1].splitlines()[0]) for output in outputs]
    return {name: list(zip(*(each[name] for each in by_rank), strict=True)) for name in CASES}


@pytest.mark.minimums
@pytest.mark.xdist_group(__name__)
class TestGpus:
    @pytest.mark.parametrize(
        ("name", "taken"),
        [("nothing selected", "AB"), ("selected", "CA"), ("own GPU", "AB"), ("two own GPUs", "AD")],
    )
    def test_each_rank_takes_its_own_gpu(self, outcomes, name, taken):
        assert outcomes[name] == [tuple(taken), ("", "")]

    @pytest.mark.parametrize(
        ("name", "message"),
        [
            ("too few", "has 1 usable GPU(s) for 2 process(es)"),
            ("same selected", "Ranks 0 and 1 have the same GPU"),
            ("hidden and broken", "--gres-flags=allow-task-sharing"),
        ],
    )
    def test_a_job_that_nccl_cannot_run_is_refused(self, outcomes, name, message):
        assert [message in error for error in outcomes[name][0]] == [True, True]

    @pytest.mark.parametrize(
        ("name", "taken", "message"),
        [("shared over gloo", "AA", "have the same GPU"), ("hidden and slow", "AB", "cannot use NVLink")],
    )
    def test_a_slow_job_runs_with_one_warning(self, outcomes, name, taken, message):
        gpus, warnings = outcomes[name]
        assert (gpus, [message in each for each in warnings]) == (tuple(taken), [True, False])
