"""vLLM's worker, with a model runner that leaves room in its batch for the twins."""

from typing import Any

from torch import Tensor
from vllm.platforms import current_platform

from tvai_mca.files import fingerprint
from tvai_mca.vllm.batch import Work
from tvai_mca.vllm.state import State

if current_platform.is_cpu():
    from vllm.v1.worker.cpu.model_runner import CPUModelRunner as StockRunner
    from vllm.v1.worker.cpu_worker import CPUWorker as StockWorker
else:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner as StockRunner
    from vllm.v1.worker.gpu_worker import Worker as StockWorker


class Runner(StockRunner):
    """vLLM pads a batch to a size that it has captured. We ask for a size that fits the twins too.

    So the model runs unchanged, on a batch that has stock's shape and stock's buffers.
    """

    def _init_runtime_state(self, **options: Any) -> None:
        self.model.get_model_state_cls = lambda: State
        super()._init_runtime_state(**options)

    def gather_batch_req_state(self, scheduler_output: Any, dummy_run: bool) -> tuple[Any, Any]:
        batch, tokens_each = super().gather_batch_req_state(scheduler_output, dummy_run)
        if batch is None:
            return batch, tokens_each
        seats = batch.idx_mapping_np
        done = self.req_states.num_computed_tokens_np[seats]
        work = Work(seats, done, batch.num_scheduled_tokens, batch.is_prefilling_np)
        self.model_state.work, twins = work, self.model_state.seats.count_twins(work)
        if not (twins or batch.has_prefill):
            return batch, tokens_each
        # A graph that holds the attention too is captured for one decode row in each request.
        return batch._replace(
            num_tokens=batch.num_tokens + twins, decode_graph_eligible=False
        ), None

    def prepare_inputs(self, scheduler_output: Any, batch: Any, *args: Any) -> Any:
        without_twins = batch._replace(num_tokens=scheduler_output.total_num_scheduled_tokens)
        return super().prepare_inputs(scheduler_output, without_twins, *args)

    def sample(self, hidden_states: Tensor, *args: Any) -> Any:
        self.model_state.hidden = hidden_states
        return super().sample(hidden_states, *args)


class Worker(StockWorker):
    def init_device(self) -> None:
        super().init_device()
        self.model_runner.__class__ = Runner  # the CPU's worker has no hook for this

    def compile_or_warm_up_model(self) -> Any:
        times = super().compile_or_warm_up_model()
        self.model_runner.model_state.warming_up = False
        return times

    def fingerprint(self) -> str:
        return fingerprint(self.get_model())
