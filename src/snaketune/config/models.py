"""The `models:` section."""

from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from snaketune.config import foreign, methods, training
from snaketune.config.endpoints import Endpoint
from snaketune.config.evals import EarlyStopping
from snaketune.config.images import Images
from snaketune.config.playing import Playing
from snaketune.config.qat import Qat
from snaketune.config.resources import GpuResources
from snaketune.config.rewards import Rewards, RewardSum
from snaketune.config.section import Name, Names, Number, Positive, reject
from snaketune.config.spelling import plain
from snaketune.config.weight_patterns import WeightPatterns
from snaketune.errors import nearest

# Names of chat templates, and TRL's copy of each.
TEMPLATES = {"qwen": "qwen2_5", "qwen3": "qwen3", "llama3": "llama3", "llama3.1": "llama3_1", "llama3.2": "llama3_2"}
PLAIN_TEMPLATE = "plain"
UNTRAINED_KEYS = {"base", "template", "template_options", "trust_remote_code", "resources", "sweep", "images"}


def default_group_size(rows_per_step: int) -> int:
    """Keep four related rows together, while a step still holds four groups. docs/performance.md has the figures."""
    return max(1, min(4, rows_per_step // 4))


class Model(Playing):
    foreign_keys = foreign.KEYS

    base: str | None = None
    """The model to start from: a Hub `NAME[@REV]` or a folder, holding a whole model or a LoRA adapter."""
    parent: str | None = None
    """A model of this config to continue, in place of `base`."""
    endpoint: Endpoint | None = None
    """A server to ask, in place of `base`. It is not trained."""
    method: str = Field(default=methods.DEFAULT_METHOD, json_schema_extra={"enum": [*methods.names()]})
    """How to train."""
    teacher: str | None = None
    """For `distill`: the model of this config whose token probabilities are learnt."""
    shuffle: bool = True
    """`false` trains on the rows in their source's order, and on the datasets in the order of `data`."""
    data: dict[str, Annotated[Number, Field(gt=0)] | None] = Field(default={}, min_length=1)
    """A dataset, a list, or `{name: weight}` for their shares of an epoch. A `base` with none is only evaluated."""
    replay: dict[str, Annotated[Number, Field(gt=0, lt=1)]] = {}
    """`{name: share}`: that share of an epoch is a seeded sample of an earlier dataset."""
    lora: dict[str, Any] | None = None
    """PEFT's `LoraConfig` settings; all linear layers by default. Leave out for full fine-tuning."""
    quantize: Literal["nf4"] | None = None
    """Hold the frozen weights in 4 bits (QLoRA)."""
    qat: Qat | None = None
    """Without `lora`: train with the linear layers rounded as they will be once the model is quantized."""
    loraplus_lr_ratio: Number | None = Field(default=None, gt=0)
    """LoRA+: the adapter's B matrices train at this multiple of the learning rate."""
    train_only: WeightPatterns = []
    """Without `lora`: patterns of the weights that train, such as `mlp` or `layers.-1`. The rest are frozen."""
    images: Images = Images()
    """How the images of its rows are read."""
    train: dict[str, Any] = {}
    """TRL's settings for the method, such as those of `SFTConfig`. `learning_rate` may be `auto`."""
    early_stopping: EarlyStopping | None = None
    """Stops once a metric no longer improves on the validation rows, and keeps the best step."""
    rewards: Rewards = []
    """What GRPO raises: their weighted sum."""
    reward_sum: RewardSum | None = None
    """Rounds and clamps that sum."""
    matrix: dict[str, Any] = {}
    """`{setting: [values]}` makes a model for each combination."""
    sweep: Name | None = None
    """Set by `matrix`. Models of one sweep share their tokens where they can."""
    stochastic_rounding: bool = False
    """Hold trained weights and gradients in bf16, at half the memory, and round each update at random."""
    template: str | None = None
    """A chat template: `qwen`, `qwen3`, `llama3`, `llama3.1`, `llama3.2`, `plain` or a file. Default: the start's."""
    template_options: dict[Annotated[str, Field(pattern=r"^[A-Za-z]\w*$")], bool | int | str] = {}
    """Variables of the template, such as `enable_thinking`. They are saved with it."""
    new_tokens: Names = []
    """Spellings, such as `<ANSWER>`, that each become one token. Their embeddings are trained, with `lora` too."""
    train_on: Literal["replies", "last", "all"] = "replies"
    """Which tokens get a loss: every reply, the last reply, or everything."""
    abstain_below: Number | None = Field(default=None, gt=0, lt=1)
    """With `output: labels`, give no label where its calibrated probability is lower."""
    max_too_long: Number = Field(default=0.05, ge=0, le=1)
    """The share of rows that may be left out for not fitting `train.max_length`."""
    min_length: Positive | None = None
    """Training rows of `data` with fewer tokens are left out, and counted."""
    share_prefixes: bool = True
    """Compute each shared prefix once. `false` gives padded batches and a plain shuffle."""
    group_size: Positive | None = None
    """Related rows kept together in a step. Default: 4, and at most a quarter of the step. 1 is a plain shuffle."""
    tokens_per_pass: Positive | None = None
    """Tokens in memory at once, unless a row is longer. Default: from the memory estimate."""
    save_minutes: Number = Field(default=15, gt=0)
    """The longest time between two checkpoints."""
    trust_remote_code: bool = False
    """Allow the base's own Python code to run."""
    resources: GpuResources = GpuResources()
    """For training."""

    @field_validator("method")
    @classmethod
    def _has_a_file(cls, method: str) -> str:
        if method not in methods.names():
            raise ValueError(f"'{method}' is not a choice. " + nearest(method, methods.names()))
        return method

    @field_validator("data", mode="before")
    @classmethod
    def _by_name(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return data
        weights: dict[str, Any] = {}
        for item in data if isinstance(data, list) else [data]:
            if not isinstance(item, dict):
                item = {str(item): None}
            elif label := next((key for key in ("name", "dataset") if key in item and set(item) <= {key, "weight"}), 0):
                item = {str(item[label]): item.get("weight")}
            if weights.keys() & item.keys():
                raise ValueError("names a dataset twice. To see it more often, give weights: {name: weight}.")
            weights |= item
        return weights

    @field_validator("data")
    @classmethod
    def _all_weighted_or_none(cls, data: dict[str, float | None], others: ValidationInfo) -> dict[str, float | None]:
        if len({weight is None for weight in data.values()}) > 1:
            raise ValueError("give every dataset a weight, or none.")
        if len(data) == 1:
            return dict.fromkeys(data)
        return dict(sorted(data.items())) if others.data.get("shuffle") else data

    @field_validator("template_options", mode="before")
    @classmethod
    def _decimals_are_text(cls, options: Any) -> Any:
        if not isinstance(options, dict):
            return options
        return {
            key: str(one) if isinstance(one, float) and "." in str(one) else plain(one) for key, one in options.items()
        }

    @field_validator("new_tokens")
    @classmethod
    def _distinct_words(cls, tokens: list[str]) -> list[str]:
        reject([((at,), "is empty. Remove it.") for at, token in enumerate(tokens) if not token.strip()])
        if twice := [token for token, times in Counter(tokens).items() if times > 1]:
            raise ValueError(f"names {twice[0]} twice. Remove one.")
        return tokens

    @field_validator("lora", "early_stopping", mode="before")
    @classmethod
    def _switch(cls, lora: Any) -> Any:
        return ({} if lora else None) if isinstance(lora, bool) else lora

    @field_validator("qat", mode="before")
    @classmethod
    def _format_alone(cls, qat: Any) -> Any:
        return {"format": qat} if isinstance(qat, str) else qat

    @field_validator("lora")
    @classmethod
    def _peft_names(cls, lora: dict[str, Any] | None) -> dict[str, Any] | None:
        return None if lora is None else training.check_lora(lora)

    @field_validator("train")
    @classmethod
    def _trl_names(cls, train: dict[str, Any], others: ValidationInfo) -> dict[str, Any]:
        return training.check_train(train, others.data["method"]) if "method" in others.data else train

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.endpoint:
            others = sorted(self.changed(*self.model_fields_set - {"endpoint", "sweep"}))
            reject([((key,), "does not go with `endpoint`, which is only asked. Remove it.") for key in others])
            return self
        if (self.base is None) == (self.parent is None):
            reject([((), "needs either `base` (a Hub name or a folder) or `parent` (a model here), and not both.")])
        if not self.data and self.model_fields_set - UNTRAINED_KEYS:
            reject([(("data",), "is required for a model that trains. Add it.")])
        if self.images.train != "none" and (not self.data or self.resources.is_sharded):
            fix = "does not go with FSDP. Use ddp, or remove it" if self.data else "needs `data` to train on. Add that"
            reject([(("images", "train"), f"{fix}.")])
        if both := self.replay.keys() & self.data.keys():
            reject([(("replay",), f"'{min(both)}' is in `data` too. Remove it from one of the two.")])
        if sum(self.replay.values()) >= 1:
            reject([(("replay",), "the shares leave no room for `data`. Keep their sum below 1.")])
        if self.stochastic_rounding and (
            self.resources.strategy == "fsdp" or self.setting("fp16") or not self.setting("bf16")
        ):
            reject([(("stochastic_rounding",), "needs bf16, and does not go with FSDP. Remove it, or those settings.")])
        if self.resources.is_sharded and (optimizer := self.setting("optim")) not in training.SHARDED_OPTIMIZERS:
            fix = f"Choose from {', '.join(training.SHARDED_OPTIMIZERS)}, or use ddp."
            reject([(("train", "optim"), f"{optimizer} cannot step FSDP's shards. {fix}")])
        self._suits_its_method()
        self._can_stop_early()
        self._can_round()
        self._can_keep_order()
        for name in ("group_size", "tokens_per_pass"):
            if not self.share_prefixes and getattr(self, name):
                reject([((name,), "has no effect with `share_prefixes: false`. Remove one of the two.")])
        if self.group_size and self.group_size > self.rows_per_step:
            reject([(("group_size",), f"is more than the {self.rows_per_step} rows of a step. Lower it.")])
        return self

    def _suits_its_method(self) -> None:
        method = self.method_spec
        if self.train_on != "replies" and not method.takes_train_on:
            those = methods.those_with("takes_train_on")
            reject([(("train_on",), f"applies to {those}, not to {self.method}. Remove it.")])
        if self.teacher and not method.has_teacher:
            those = methods.those_with("has_teacher")
            reject([(("teacher",), f"only {those} has a teacher. Set that, or remove this.")])
        if method.has_teacher and not self.teacher:
            reject([(("teacher",), f"is required for `method: {self.method}`. Name a model of this config.")])
        if method.has_rewards:
            if not any(reward.weight for reward in self.rewards):
                reject([(("rewards",), f"{self.method.upper()} needs a reward with a weight other than 0. Add one.")])
            if len({reward.name for reward in self.rewards}) < len(self.rewards):
                reject([(("rewards",), "names a reward twice. Remove one.")])
        else:
            if not self.early_stopping or self.early_stopping.metric == "loss":
                fix = "Remove it, or move it to an eval"
                reject([((key,), f"only GRPO and early stopping play episodes. {fix}.") for key in self.playing])
            if unused := self.changed("rewards", "reward_sum"):
                those = methods.those_with("has_rewards")
                reject([((key,), f"only {those} has rewards. Set that, or remove this.") for key in unused])
        reject(list(method.check_model(self)))

    def _can_stop_early(self) -> None:
        if not (stopping := self.early_stopping):
            return
        twice = [key for key in ("load_best_model_at_end", "metric_for_best_model") if key in self.train]
        reject([(("train", key), "`early_stopping` already keeps the best step. Remove this.") for key in twice])
        at = ("early_stopping", "metric")
        if self.resources.strategy == "fsdp" and stopping.metric != "loss":
            reject([(at, "under FSDP only `loss` can be measured during training. Use that, or ddp.")])

    def _can_round(self) -> None:
        if not self.qat:
            return
        if self.method_spec.has_reference or self.method_spec.has_rewards:
            reject([(("qat",), f"does not go with {self.method}, whose reference would not be rounded. Remove it.")])
        if self.early_stopping and self.early_stopping.metric != "loss":
            reject([(("early_stopping", "metric"), "only `loss` is measured with the rounding of `qat`. Use that.")])
        if self.qat.after_steps and self.is_steered:
            readers = "early stopping, `learning_rate: auto`, a best step or a schedule by loss"
            reject([(("qat", "after_steps"), f"{readers} would go by losses from before the rounding. Remove it.")])

    def _can_keep_order(self) -> None:
        if self.shuffle:
            return
        if self.group_size or self.replay or any(self.data.values()):
            reject([(("shuffle",), "`group_size`, `replay` and weights in `data` mix the rows. Remove them, or this.")])
        if "data_seed" in self.train:
            reject([(("train", "data_seed"), "has no effect with `shuffle: false`. Remove one of the two.")])

    @property
    def method_spec(self) -> type[methods.MethodSpec]:
        """What its method declares."""
        return methods.find(self.method)

    @property
    def checks_every(self) -> float | str | None:
        """How often `early_stopping` checks: in steps, a share of the run, `epoch`, or None for the default."""
        strategy = self.train.get("eval_strategy")
        by_steps = self.setting("eval_steps") or self.setting("logging_steps")
        return (self.early_stopping and self.early_stopping.every) or (by_steps if strategy == "steps" else strategy)

    @property
    def scorers(self) -> list[str]:
        """Its rewards, and the metric that stops it."""
        stopping = [self.early_stopping.metric] if self.early_stopping else []
        return list(dict.fromkeys([*(reward.name for reward in self.rewards), *stopping]))

    @property
    def is_steered(self) -> bool:
        """Whether held-out rows decide which weights come out."""
        return bool(self.early_stopping) or self.tries_rates or training.steered_by_test_loss(self.train)

    @property
    def tries_rates(self) -> bool:
        return self.train.get("learning_rate") == training.AUTO

    @property
    def leaves_batch_open(self) -> bool:
        """Whether the size of a step is chosen. `max_steps`, `group_size` and groups of replies all count on it."""
        is_given = self.train.keys() & {*training.BATCH, "max_steps"}
        return not (is_given or self.group_size or self.method_spec.has_rewards)

    def setting(self, name: str) -> Any:
        """Return a `train:` setting, or TRL's default. For one that is chosen, see `training/defaults.py`."""
        return self.train.get(name, training.default(name, self.method))

    @property
    def datasets(self) -> list[str]:
        return [*self.data, *sorted(self.replay)]

    @property
    def batch(self) -> int:
        """The size of a step. It is the same for any number of GPUs, so resources never change what is learnt."""
        return int(self.setting("per_device_train_batch_size") * self.setting("gradient_accumulation_steps"))

    @property
    def rows_per_step(self) -> int:
        """The rows of a step. GRPO's batch counts replies, several to a row."""
        return self.batch // (self.setting("num_generations") or 1)

    @property
    def tokenizing(self) -> dict[str, Any]:
        """The settings that decide its tokens, beside its start."""
        found = self.changed("method", "data", "replay", "template", "template_options", "train_on", "new_tokens")
        if "max_too_long" in self.model_fields_set and self.max_too_long != 0.5:  # which stored keys leave out
            found["max_too_long"] = self.max_too_long
        found |= {"images": self.images.changed("max_tokens")} if self.images.max_tokens else {}
        found |= self.changed("min_length") | ({"order": [*self.data]} if self.orders_datasets else {})
        limits = ("max_length", "max_prompt_length", "max_completion_length")
        lengths = {name: self.train[name] for name in limits if name in self.train}
        return found | ({"train": lengths} if lengths else {})

    @property
    def orders_datasets(self) -> bool:
        return not self.shuffle and len(self.data) > 1

    @property
    def rows_per_group(self) -> int:
        if not (self.share_prefixes and self.shuffle):
            return 1
        return self.group_size or default_group_size(self.rows_per_step)

    @property
    def template_file(self) -> str | None:
        return None if self.template in (*TEMPLATES, PLAIN_TEMPLATE) else self.template
