"""vLLM's scheduler, which also counts the twins, keeps images whole and shares no boosted key."""

from typing import Any

from vllm.v1.core.sched import async_scheduler, scheduler

from tvai_mca.plan import spread, unspread
from tvai_mca.vllm.service import Service


class Scheduler(scheduler.Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._service, self._rows_left = Service.of(self.vllm_config), 0
        self._allocate_tokens = self.kv_cache_manager.allocate_slots
        self.kv_cache_manager.allocate_slots = self._allocate

    def add_request(self, request: Any) -> None:
        request.tvai = prompt = self._service.read(request)
        if prompt.steered:
            # Without a hash, a page is neither looked up in the prefix cache nor put there.
            del request.block_hashes[(prompt.tokens.length - 1) // self.hash_block_size :]
            request._block_hasher = None
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        self._rows_left = self.scheduler_config.max_num_batched_tokens
        return super().schedule(*args, **kwargs)

    def _clip_prefill_chunk_end(self, request: Any, done: int, count: int) -> int:
        """vLLM asks this of every request in a step, those that decode included."""
        fork, count = request.tvai.fork, super()._clip_prefill_chunk_end(request, done, count)
        fitting, _ = unspread(spread(done, fork) + self._rows_left, fork)
        return max(0, request.tvai.last_cut(min(done + count, fitting)) - done)

    def _next_waiting_queue(self, *args: Any) -> Any:
        """Once the batch is full, vLLM would otherwise try every request that waits."""
        return super()._next_waiting_queue(*args) if self._rows_left > 1 else None

    def _allocate(self, request: Any, count: int, **options: Any) -> Any:
        """The twins' keys take slots that vLLM counts as lookahead."""
        done = request.num_computed_tokens + options.get("num_new_computed_tokens", 0)
        first, stop = (spread(tokens, request.tvai.fork) for tokens in (done, done + count))
        options["num_lookahead_tokens"] = stop - done - count
        if (blocks := self._allocate_tokens(request, count, **options)) is not None:
            self._rows_left -= stop - first
        return blocks


class AsyncScheduler(Scheduler, async_scheduler.AsyncScheduler):
    pass
