"""What one rank of a large run holds and sends in a pass, traced through the real learner on fake tensors."""

import warnings
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from tests.pretend import even_routing, fused_attention, fused_head, lone_rank, on_gpu_kernels, trusting_probes
from tests.samples import sequence
from verl_ext.config import memory
from verl_ext.core.seeding import Generators
from verl_ext.core.shape import Sizes
from verl_ext.learner import building, network
from verl_ext.learner.sharded_model import local
from verl_ext.models.adapters import add_adapters
from verl_ext.models.checkpoint_layout import empty_model
from verl_ext.models.shape import shape_of


class Trace(NamedTuple):
    """Bytes of one rank."""

    peak: float
    estimate: float
    sent: float
    between_nodes: float


class TotalTracker(MemTracker):
    """Without the figures for each module, which take minutes."""

    _pre_fw_hook = _post_fw_hook = _pre_bw_hook = _post_bw_hook = lambda *_: None


class Traffic(TorchDispatchMode):
    """Counts the least that rank 0 must send for its collectives, with 8 ranks to a node."""

    sent = between_nodes = 0.0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if operation.namespace == "c10d" and "_base_" in str(operation):  # not the small sums of sequence parallelism
            output, given, group = arguments[:3]
            ranks = dist.get_process_group_ranks(dist.ProcessGroup.unbox(group))
            size, in_node = max(output.nbytes, given.nbytes), sum(rank < 8 for rank in ranks)
            self.sent += size * (1 - 1 / len(ranks))
            # What a gather or a reduction moves between nodes, it moves once for all of a node's ranks.
            sharing = 1 if "alltoall" in str(operation) else in_node
            self.between_nodes += size * (1 - in_node / len(ranks)) / sharing
        return operation(*arguments, **keywords or {})


def on_gpus_of(gib):
    return patch.object(memory, "_capacity", lambda _: (gib * memory.GIB, "a GPU"))


def trace(plan, config):
    """The second of two full passes, beside the first one's gradients and AdamW's moments."""
    sizes = Sizes(shape_of(empty_model(config)))
    estimate, settings = memory.estimate_memory(plan, sizes), plan.learner_for(sizes).replace(**{"mesh.device": "cpu"})
    batch = [sequence(np.arange(200), np.arange(int(plan.tokens_per_pass * plan.sequence_ranks) - 199))]
    on_the_tree = patch.object(network.Network, "choose_path", lambda self, *_: self.use_tree(True))
    with (
        lone_rank(settings.mesh) as ranks,
        on_gpu_kernels(),
        fused_attention(),
        fused_head(),
        even_routing(),
        trusting_probes(),
        Generators(0),
    ):
        if plan.sequence_ranks > 1:
            ranks.split_sequences(plan.sequence_ranks)
        with FakeTensorMode(allow_non_fake_inputs=True), on_the_tree:
            stored_as = (
                torch.bfloat16 if settings.model.lora_rank else torch.float32
            )  # the learner casts no fake tensor
            model = AutoModelForCausalLM.from_config(config, dtype=stored_as).eval()
            if settings.model.lora_rank:
                with patch("torch.nn.Module._apply", lambda self, *_, **__: self):  # fake tensors cannot be moved
                    add_adapters(model, settings.model, seed=0)
            policy = building._shard(model, lambda tensor: tensor.data, None, settings, ranks)
            policy.chunked, policy.split = True, ranks.split
            tracker = TotalTracker()
            tracker.track_external(*map(local, policy.parameters()))
            with tracker, warnings.catch_warnings(action="ignore"):  # of the modules that it does not track
                policy(batch).main.sum().backward()
                with Traffic() as traffic:
                    policy(batch).main.sum().backward()
            moments = 2 * sum(local(tensor).nbytes for tensor in policy.parameters() if tensor.requires_grad)
    peak = max(usage["Total"] for usage in tracker.get_tracker_snapshot("peak").values()) + moments
    return Trace(peak, estimate.learner_state + estimate.activations, traffic.sent, traffic.between_nodes)
