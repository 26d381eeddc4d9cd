"""A model with its tokenizer and its weights on the devices: what is trained, evaluated, tried and exported."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from easydel_core.errors import UserError, did_you_mean, some_of
from easydel_core.lora import Adapter, Tensors, Tree, merge
from easydel_like.config import RunConfig
from easydel_like.config.axolotl import note_no_effect
from easydel_like.hub.files import ModelFiles
from easydel_like.hub.loading import load_weights
from easydel_like.hub.peft import StoredAdapter
from easydel_like.hub.tensors import model_tensors
from easydel_like.hub.tokenizer_files import tokenizer_files
from easydel_like.hub.weights import AdjustedWeights, GivenWeights, StoredWeights, WeightSource
from easydel_like.hub.writing import USAGE, as_json
from easydel_like.models.config import PretrainedConfig
from easydel_like.models.generation import Sampling, generate_ids
from easydel_like.models.parameters import shardings_of
from easydel_like.training.job import Job, make_job
from easydel_like.training.recipe import RECIPE
from easydel_like.training.tokenizer import tokenizer_for, tokenizer_source

GENERATION_CONFIG = "generation_config.json"
BASE_KEYS = {"overrides_of_model_config", "load_in_4bit", "load_in_8bit", "adapter", "recipe"}
Prompt = str | Sequence[Mapping[str, Any]]


@dataclasses.dataclass
class TunedModel:
    job: Job
    tokenizer: Any
    base_config: PretrainedConfig
    files: ModelFiles | None  # the base's, unless it exists only in memory
    given_params: Any = None
    generation_config: dict[str, Any] = dataclasses.field(default_factory=dict)
    chat: bool | None = None  # whether it was trained on the chat template
    token_ids: dict[str, int] = dataclasses.field(default_factory=dict)  # config fields that special_tokens changed
    step: int | None = None  # how far its run has come
    is_lost: bool = False
    trained: Tensors | None = None
    frozen: Tree = None
    base_checksums: dict[str, int] = dataclasses.field(default_factory=dict)
    expected_checksums: tuple[Mapping[str, int], object] | None = None  # of a checkpoint's base, and its path
    stored_dtypes: dict[str, str] | None = None  # a checkpoint's record of the base's, which spares opening it
    has_given_tokenizer: bool = False

    @classmethod
    def describe(
        cls, config: RunConfig, model: PretrainedConfig | None = None, params: Any = None, tokenizer: Any = None
    ) -> "TunedModel":
        """Reads everything but the weights. `model` and `params` stand in for `base_model`'s files."""
        has_no_files = model is not None and params is not None and not config.base_model
        files = None if has_no_files else ModelFiles(config.base_model, config.revision_of_model)
        if model is None:
            assert files is not None
            model = files.model_config()
        if unread := [name for name in config.overrides_of_model_config if not model.knows(name)]:
            note_no_effect(
                [f"overrides_of_model_config.{name} ({model.model_type} has no such field)" for name in unread]
            )
        model = model.replace(**config.overrides_of_model_config)
        is_given = tokenizer is not None
        tokenizer, grown = tokenizer_for(config, model, tokenizer)
        job = make_job(config, model, grown_vocabulary=grown)
        tuned = cls(job, tokenizer, model, files, params, files.json(GENERATION_CONFIG, optional=True) if files else {})
        tuned.has_given_tokenizer = is_given
        if config.lora_model_dir:
            adapter = ModelFiles(config.lora_model_dir)
            tuned.generation_config |= adapter.json(GENERATION_CONFIG, optional=True)
            tuned.token_ids = adapter.json(USAGE, optional=True).get("token_ids", {})
        tuned.add_stop_ids([])
        changed = {"bos_token", "eos_token"} & config.special_tokens.keys()
        tuned.token_ids |= {f"{token}_id": getattr(tokenizer, f"{token}_id") for token in changed}
        return tuned

    @property
    def carried(self) -> list[str]:
        """The frozen weights that `lora_model_dir` brings in place of the base's, by path."""
        replaced = self._start[1]
        frozen = (self.job.parameters[path] for path, form in self.job.forms.items() if not form.trained)
        return [parameter.path for parameter in frozen if any(parameter.name(n) in replaced for n in parameter.layers)]

    @cached_property
    def _start(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """The factors and whole tensors of the adapter that the run starts from."""
        job = self.job
        if job.adaptation is None or not job.config.lora_model_dir:
            return {}, {}
        self._adapter_files = ModelFiles(job.config.lora_model_dir)  # its downloads last as long as it does
        return StoredAdapter(self._adapter_files).read(job.model.config, job.parameters, job.adaptation)

    @cached_property
    def base(self) -> WeightSource:
        if self.given_params is not None:
            source: WeightSource = GivenWeights(self.base_config, self.given_params)
        elif self.files is None:
            raise UserError("The base model was given in memory, and has no files. Give a folder with --base-model.")
        else:
            source = StoredWeights(self.base_config, model_tensors(self.files), self.files.name)
        return AdjustedWeights(source, self.job.parameters, self._start[1])

    @property
    def base_dtypes(self) -> dict[str, str]:
        return self.stored_dtypes or {path: str(self.base.dtype(path)) for path in self.job.parameters}

    @property
    def params(self) -> Tree:
        if self.frozen is None:
            self.load()
        assert self.trained is not None
        return merge(self.trained, self.frozen)

    def load(self, *, frozen: bool = True) -> None:
        """Loads whichever halves are absent. Without `frozen`, leaves the frozen base's arrays out."""
        if self.is_lost:
            raise UserError(
                f"The weights were let go when training failed. Train again, or open a checkpoint in "
                f"{self.job.config.output_dir} with easydel_like.generate or export."
            )
        job = self.job
        wanted = {path: form for path, form in job.forms.items() if (self.trained is None if form.trained else frozen)}
        weights, checksums = load_weights(self.base, wanted, job.mesh) if wanted else ({}, {})
        self.base_checksums = {path: value for path, value in checksums.items() if not wanted[path].trained}
        self.require_same_base()
        trained, self.frozen = job.halves(weights, self._fresh_adapters(weights))
        if self.trained is None:
            for name, factor in self._start[0].items():
                like = trained[name]
                trained[name] = jax.make_array_from_callback(
                    like.shape, like.sharding, factor.astype(like.dtype).__getitem__
                )
            self.trained = trained

    def _fresh_adapters(self, weights: Mapping[str, Any]) -> dict[str, Adapter]:
        job = self.job
        if job.adaptation is None:
            return {}
        places = shardings_of(jax.eval_shape(job.adapters, weights), job.parameters, job.mesh)
        return jax.jit(job.adapters, out_shardings=places)(weights)

    def require_same_base(self) -> None:
        expected, checkpoint = self.expected_checksums or (self.base_checksums, None)
        if differing := [path for path, value in self.base_checksums.items() if expected.get(path) != value]:
            raise UserError(
                f"base_model {self.job.config.base_model} is not the one that {checkpoint} was trained on: "
                f"{some_of(differing)} differ. Point base_model at the original."
            )

    def release(self) -> None:
        """Lets go of the devices' memory, which a notebook's traceback would otherwise hold."""
        self.trained = self.frozen = None
        self.is_lost = True

    @property
    def stop_ids(self) -> list[int]:
        return _as_list(self.generation_config.get("eos_token_id"))

    def add_stop_ids(self, ids: Sequence[int]) -> None:
        """The model's and the tokenizer's own are always among them."""
        own = [*_as_list(self.base_config.eos_token_id), *_as_list(getattr(self.tokenizer, "eos_token_id", None))]
        if stops := list(dict.fromkeys([*self.stop_ids, *own, *map(int, ids)])):
            self.generation_config |= {"eos_token_id": stops if len(stops) > 1 else stops[0]}
        # With this flag, transformers would rebuild the file from config.json.
        self.generation_config.pop("_from_model_config", None)
        self.__dict__.pop("assets", None)

    @cached_property
    def assets(self) -> dict[str, bytes]:
        """The small files that go with every export and checkpoint."""
        usage: dict[str, Any] = {"format_version": 1, "chat": self.chat, "token_ids": self.token_ids}
        usage["config"] = self.job.config.model_dump(include=BASE_KEYS)
        files = {GENERATION_CONFIG: as_json(self.generation_config), USAGE: as_json(usage)}
        if self.job.config.recipe:
            files[RECIPE] = self.job.config.recipe.encode()
        if self.tokenizer is not None:
            config = self.job.config
            has_same_tokens = not (config.special_tokens or config.tokens or self.has_given_tokenizer)
            source = tokenizer_source(config, self.tokenizer if self.has_given_tokenizer else None)
            files |= tokenizer_files(self.tokenizer, source, has_same_tokens=has_same_tokens)
        return files

    def generate(
        self, prompts: Prompt | Sequence[Prompt], *, chat: bool | None = None, seed: int = 0, **sampling: Any
    ) -> Any:
        """The answer to a text or a list of messages; a list of answers to a list of them.

        With `chat`, a text is a user's turn. By default it is, unless the model was trained on plain text.
        `sampling` may set `max_new_tokens`, `temperature`, `top_k` and `top_p`.
        """
        known = [field.name for field in dataclasses.fields(Sampling)]
        for name in sampling.keys() - known:
            raise UserError(f"{name} is no option of generate.{did_you_mean(name, known)} It has {', '.join(known)}.")
        is_one = isinstance(prompts, str) or (len(prompts) > 0 and isinstance(prompts[0], Mapping))
        ids = [self.encode(prompt, chat) for prompt in ([prompts] if is_one else prompts)]  # type: ignore[arg-type]
        answers = self.continue_ids(ids, Sampling(**sampling), seed)
        return answers[0] if is_one else answers

    def encode(self, prompt: Prompt, chat: bool | None = None) -> list[int]:
        tokenizer = self.tokenizer
        if tokenizer is None:
            raise UserError("Generating text needs a tokenizer, and the model has none. Set tokenizer_config.")
        chat = next(choice for choice in (chat, self.chat, bool(tokenizer.chat_template)) if choice is not None)
        if isinstance(prompt, str) and not chat:
            has_bos = bool(tokenizer.bos_token) and prompt.startswith(tokenizer.bos_token)
            return tokenizer.encode(prompt, add_special_tokens=not has_bos)
        if not tokenizer.chat_template:
            raise UserError("The tokenizer has no chat template. Give plain text, with chat off.")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        return tokenizer.encode(text, add_special_tokens=False)

    def continue_ids(self, prompts: Sequence[Sequence[int]], sampling: Sampling, seed: int = 0) -> list[str]:
        answers = generate_ids(self.job.model, self.params, prompts, sampling, self.stop_ids, seed)
        return [self.tokenizer.decode(ids, skip_special_tokens=True) for ids in answers]


def _as_list(ids: int | Sequence[int] | None) -> list[int]:
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)
