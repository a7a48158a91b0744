"""What /metrics reports, under vLLM's names so that its benchmark and dashboards can read it."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from specdec.engine import Result

_TOTALS = {
    "request_success": "Choices that finished. The other vllm counters are of these.",
    "prompt_tokens": "Prompt tokens.",
    "prefix_cache_hits": "Prompt tokens that the prefix cache supplied.",
    "generation_tokens": "Output tokens.",
    "spec_decode_num_drafts": "Rounds.",
    "spec_decode_num_draft_tokens": "Drafts that were verified.",
    "spec_decode_num_accepted_tokens": "Drafts that were output.",
}


class Counters(Collector):
    """The engine's thread writes them, and any may read."""

    def __init__(self, model: str, draft_tokens: int):
        self._model, self._totals = model, dict.fromkeys(_TOTALS, 0)
        self._by_position = [0] * draft_tokens
        self.unfinished = self.cancelled = 0

    def add(self, result: Result) -> None:
        totals, rounds = self._totals, result.trace
        totals["request_success"] += 1
        totals["prompt_tokens"] += len(result.prompt_token_ids)
        totals["prefix_cache_hits"] += result.cached_tokens
        totals["generation_tokens"] += len(result.token_ids)
        totals["spec_decode_num_drafts"] += len(rounds)
        totals["spec_decode_num_draft_tokens"] += sum(len(one.drafted) for one in rounds)
        for accepted, count in Counter(one.accepted for one in rounds).items():
            totals["spec_decode_num_accepted_tokens"] += accepted * count
            for position in range(accepted):
                self._by_position[position] += count

    def collect(self) -> Iterator[Metric]:
        for name, meaning in _TOTALS.items():
            yield self._one(CounterMetricFamily, f"vllm:{name}", meaning, self._totals[name])
        name, labels = "vllm:spec_decode_num_accepted_tokens_per_pos", ["model_name", "position"]
        positions = CounterMetricFamily(name, "Rounds that accepted each draft.", labels=labels)
        for position, count in enumerate(self._by_position):
            positions.add_metric([self._model, str(position)], count)
        yield positions
        yield self._one(CounterMetricFamily, "specdec:cancelled", "Choices.", self.cancelled)
        yield self._one(GaugeMetricFamily, "specdec:unfinished", "Choices.", self.unfinished)

    def _one(self, family: type, name: str, meaning: str, value: int) -> Metric:
        metric = family(name, meaning, labels=["model_name"])
        metric.add_metric([self._model], value)
        return metric
