"""A client whose replies come from vLLM, through TRL's `VLLMGeneration`, with the weights of the model in training."""

from collections.abc import Iterator
from functools import partial

import torch

from snaketune.errors import UserError
from snaketune.inference.client import Store
from snaketune.inference.local import LocalClient
from snaketune.inference.request import Request, SamplingParams
from snaketune.inference.torch_model import TorchModel
from snaketune.models import classes, vocabulary
from snaketune.models.types import LanguageModel
from snaketune.terminal import say
from snaketune.training.context import RunContext
from snaketune.upstream import trl_parts

PART = ".token_adapter"
PASSED_ON = (
    "mode structured_outputs_regex server_base_url server_host server_port server_timeout group_port "
    "tensor_parallel_size gpu_memory_utilization max_model_length enable_sleep_mode model_impl"
)
"""`VLLMGeneration`'s arguments that are keys of `train:`, there with `vllm_` before them."""
SAMPLING = "temperature top_p top_k min_p repetition_penalty max_completion_length"


class VllmClient(LocalClient):
    """Every rank must ask at once, for whole groups of replies, which are sampled as `train:` says."""

    def __init__(self, run: RunContext) -> None:
        super().__init__(TorchModel(run.runner), run.reader, run.context_length, quiet=True)
        args, start = run.args, run.trainee.start
        base = classes.config_of(start.folder, start.trust_remote_code)  # vLLM builds its model from these files
        if vocabulary.size(run.model) > base.get_text_config().vocab_size:
            raise UserError(
                f"models.{run.trainee.name}.train.use_vllm: the model has more tokens than the weights that vLLM "
                "starts from. Remove this, or add the tokens in a parent that trains without `lora:`."
            )
        self.group_size = args.num_generations
        self.sampled_log_probs: list[list[float | None]] = []
        """vLLM's own of the latest replies' tokens, in the order of their requests."""
        self.generation = trl_parts.vllm_generation(
            model=run.model,
            accelerator=run.accelerator,
            processing_class=run.tokenizer,
            max_num_seqs=run.spec.batch * args.vllm_tensor_parallel_size,
            trust_remote_code=run.trainee.resolved.trusts_code,
            logprobs=0,
            generation_kwargs={"stop_token_ids": run.reader.stops},
            **{name: getattr(args, f"vllm_{name}") for name in PASSED_ON.split()},
            **{name: getattr(args, name) for name in SAMPLING.split()},
        )
        trl_parts.rewrite_sent_weights(self.generation, partial(with_token_rows, run.model))
        asks = args.vllm_mode == "server" and args.vllm_importance_sampling_correction and run.is_main_process
        if asks and (mode := trl_parts.server_logprobs_mode(self.generation)) != "processed_logprobs":
            say(
                f"warning: the vLLM server has `--logprobs-mode {mode}`, which biases the correction. "
                "Give it `processed_logprobs`, or set `vllm_importance_sampling_correction: false`"
            )

    def fetch(self, requests: list[Request], params: SamplingParams, store: Store, cached: int) -> None:
        self.generation.sync_weights()
        prompts = [each.prompt for each in requests]
        _, replies, log_probs, *_ = self.generation.generate(prompts, None, self.group_size)
        self.sampled_log_probs = [[likeliest[0] for likeliest in reply] for reply in log_probs]
        for request, ids in zip(requests, replies, strict=True):
            store(request, {"ids": list(ids)}, len(ids), ids[-1] in self.reader.stops)


def with_token_rows(model: LanguageModel, sent: trl_parts.NamedWeights) -> Iterator[tuple[str, torch.Tensor]]:
    """Write an adapter's trained token rows into their tables, each of which comes just before its rows.

    TRL merges LoRA's layers only. It would send those rows under PEFT's own names, which no model of vLLM has.
    """
    adapters = {name.removeprefix("base_model.model."): each for name, each in model.named_modules() if PART in name}
    tables = {}
    for name, tensor in sent:
        layer, found, rest = name.partition(PART)
        if not found:
            yield name, tensor
        elif rest == ".weight":
            tables[layer] = tensor
        elif rest == ".trainable_tokens_delta.default":
            table, ids = tables.pop(layer), torch.tensor(adapters[layer + PART].token_indices["default"])
            yield f"{layer}.weight", table.index_copy(0, ids.to(table.device), tensor.to(table))
        elif not rest.startswith(".trainable_tokens_"):
            yield layer + rest, tensor
