"""What vLLM's model runner calls in a step: the plan, the twins' inputs, and the contrast."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import CUDAGraphMode, get_layers_from_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.attention import Attention as Layer
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from tvai_mca.method.branch import Contrast
from tvai_mca.method.settings import Settings
from tvai_mca.vllm.attention import Attention
from tvai_mca.vllm.batch import Seats, Step, Work
from tvai_mca.vllm.service import Service

# Contrast makes several copies of its rows of logits, so it takes this many requests at a time.
_AT_ONCE = 128
_NO_WORK = Work._make(np.zeros((4, 0), np.int64))


class State(DefaultModelState):
    """warming_up: whether the requests are vLLM's own, which have no room for twins.

    work, hidden: the runner sets the step's, and then the model's output for all its rows.
    """

    supports_prompt_embeds = False

    def __init__(self, vllm_config: Any, *args: Any) -> None:
        super().__init__(vllm_config, *args)
        self.service, self.warming_up = Service.of(vllm_config), True
        self.layers = _layers_of(vllm_config, self.service.size.depth)
        first, *_ = attentions = [layer.impl for layer in self.layers.values()]
        start = get_tensor_model_parallel_rank() * first.num_heads
        self.seats = Seats(
            self.service,
            list(dict.fromkeys(own.window for own in attentions)),
            range(start, start + first.num_heads),
            (self.max_num_reqs, self.max_model_len),
            self.max_num_tokens,
            self.device,
        )
        for own, *tables in zip(attentions, self.seats.gains, self.seats.biases, strict=True):
            own.bind(*tables, self.service.settings.backend)
        for layer in self.layers.values():
            layer.sliding_window = None  # vLLM would free pages by a count that has no twins or MCA
        self._positions = torch.zeros(self.max_num_tokens, dtype=torch.int64, device=self.device)
        self._cut_off = _CutOff(self.service)
        self.work: Work | None = None
        self.hidden: Tensor | None = None
        self._step: Step | None = None

    def initialize_kv_cache(self, kv_cache_config: Any, block_tables: Any) -> None:
        (self._block_table,) = (table.gpu for table in block_tables.block_tables)

    def get_additional_cg_support(self) -> tuple[Any, str | None]:
        """Only the kernels never read a value on the host."""
        if all(layer.impl.backend == "triton" for layer in self.layers.values()):
            return AttentionCGSupport.ALWAYS, None
        return AttentionCGSupport.NEVER, "tvai_mca's PyTorch backend"

    def custom_sampler(self, sampler: Any) -> None:
        sampler.logits_processors.append(self._cut_off)

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        """This is called again when a preempted request resumes."""
        super().add_request(req_index, new_req_data)
        prompt = self.service.read(new_req_data, Settings() if self.warming_up else None)
        self.seats.admit(req_index, prompt)

    def prepare_attn(
        self, batch: Any, mode: Any, *args: Any, for_capture: bool = False, **kwargs: Any
    ) -> dict[str, Step] | None:
        work, self.work, self._step = self.work, None, None
        if for_capture:
            work = _NO_WORK
        if work is None:
            return None
        whole_graph = for_capture or mode == CUDAGraphMode.FULL
        padding = batch.num_tokens_after_padding - len(work.seats) if whole_graph else 0
        self._step = self.seats.step(work, self._block_table, padding)
        return dict.fromkeys(self.layers, self._step)

    def prepare_inputs_embeds(self, scheduled: Any, batch: Any, req_states: Any) -> Tensor:
        embeds = super().prepare_inputs_embeds(scheduled, batch, req_states)
        self._fill_twins(embeds, batch)
        return embeds

    def prepare_inputs(self, batch: Any, req_states: Any) -> dict[str, Any]:
        """The sampler reads `batch.positions`, so MCA's have a buffer of their own."""
        if not self.service.settings.mca:
            inputs = super().prepare_inputs(batch, req_states)
            self._fill_twins(inputs.get("positions", batch.positions).t(), batch)
        else:
            inputs = self.prepare_dummy_inputs(batch.num_reqs, batch.num_tokens_after_padding)
            if self._step is not None:
                self._positions[: len(self._step.positions)] = self._step.positions
        self._fill_twins(batch.input_ids, batch)
        self._fill_twins(batch.is_padding, batch)
        return inputs

    def prepare_dummy_inputs(self, num_reqs: int, num_tokens: int) -> dict[str, Any]:
        if self.service.settings.mca:
            return {"positions": self._positions[:num_tokens]}
        return super().prepare_dummy_inputs(num_reqs, num_tokens)

    def compute_sample_logits(self, hidden_states: Tensor) -> Tensor:
        """This comes before grammars and penalties, and log-probabilities are read from it."""
        every_row, self.hidden, self._cut_off.due = self.hidden, None, []
        if self._step is None or every_row is None or not len(self._step.twinned):
            return super().compute_sample_logits(hidden_states)
        places, twins, seats = self._step.contrasts
        return self._contrasted(hidden_states, every_row[twins], places, seats)

    def dummy_sampler_run(self, sampler: Any, hidden_states: Tensor) -> bool:
        """Let vLLM see the memory that it takes to contrast every request."""
        places = torch.arange(len(hidden_states), device=self.device)
        self._contrasted(hidden_states, hidden_states, places, places)
        return False

    def _contrasted(self, own: Tensor, twins: Tensor, places: Tensor, seats: Tensor) -> Tensor:
        logits = super().compute_sample_logits(torch.cat([own, twins]))
        logits, of_twins = logits[: len(own)].float(), logits[len(own) :]
        parts = (x.split(_AT_ONCE) for x in (places, seats, of_twins))
        for rows, own_seats, boosted in zip(*parts, strict=True):
            contrast = Contrast(*self.seats.contrast[:, own_seats, None])
            logits[rows] = contrast.combine(torch.stack([logits[rows], boosted], dim=1))[:, 0]
            self._cut_off.due.append((contrast, rows))
        return logits

    def _fill_twins(self, by_row: Tensor, batch: Any) -> None:
        """They take rows of vLLM's own buffers, which it believes to be padding."""
        if self._step is not None and (count := len(self._step.twinned)):
            by_row[batch.num_tokens : batch.num_tokens + count] = by_row[self._step.twinned]


class _CutOff(LogitsProcessor):
    """The last processor, so it follows the user's, and comes before temperature and top-k."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.due: list[tuple[Contrast, Tensor]] = []

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        return self.service.settings_for(sampling_params.extra_args).gamma != 1

    def apply(self, logits: Tensor, ctx: Any) -> Tensor:
        while self.due:
            contrast, rows = self.due.pop()
            logits[rows] = contrast.cut(logits[rows])
        return logits


def _layers_of(vllm_config: Any, depth: int) -> dict[str, Any]:
    layers = get_layers_from_vllm_config(vllm_config, Layer)
    in_order = [extract_layer_index(name) for name in layers] == list(range(depth))
    ours = (type(own) is Layer and type(own.impl) is Attention for own in layers.values())
    if not (in_order and all(ours)):
        raise ValueError(f"tvai_mca needs plain attention in each of this model's {depth} layers")
    return layers
