"""`Learner`: gradients, updates and samples, for a training loop of one's own."""

import copy
import functools
import math
import os
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import Array, Float

from easydel_core.errors import UserError
from easydel_core.lora import Tensors, Tree
from easydel_core.schedules import make_schedule
from easydel_like.batching.rows import by_example, device_batch
from easydel_like.config import RunConfig
from easydel_like.config.loading import ConfigSource, read_config
from easydel_like.console import log
from easydel_like.data import Tokenizer
from easydel_like.io.ledger import Origin
from easydel_like.io.paths import as_path
from easydel_like.learner import saved_state
from easydel_like.learner.accumulating import Accumulator
from easydel_like.learner.base import BaseLearner
from easydel_like.learner.building import assembly_for_own_loop
from easydel_like.learner.calls import ExampleReader, LogProbs
from easydel_like.learner.exports import Exporter
from easydel_like.models.model import LanguageModel
from easydel_like.objectives.protocol import TrainingObjective
from easydel_like.planning.advice import advising
from easydel_like.planning.jobs import with_auto_chosen
from easydel_like.reporting.callback import Record
from easydel_like.runtime import hosts
from easydel_like.runtime.chips import compiler_options
from easydel_like.sampling.answers import Answer
from easydel_like.sampling.choosing import Sampling
from easydel_like.sampling.text import Prompt, PromptFormat, Prompts, Request, Tools, prompt_ids
from easydel_like.step.dials import Dials
from easydel_like.step.job import Job, check_objective, make_job
from easydel_like.step.other_models import OtherModels
from easydel_like.step.other_weights import OtherWeights
from easydel_like.step.records import Recorder
from easydel_like.step.scoring import Scorer
from easydel_like.step.state import TrainState, shardings
from easydel_like.step.updater import UpdateMetrics, Updater

ADDED_UP = ("loss", "tokens", "supervised_tokens")  # over the objectives of one update


class _Objective(NamedTuple):
    """What a learner keeps for each objective that it has been given."""

    given: TrainingObjective | None
    read: ExampleReader
    gradient: Accumulator


class Learner:
    """A model, its adapter and its optimiser on the mesh. It needs no data and no folder.

    On a pod, every host makes the same calls with the same arguments, and gets the same results.

    Args:
      config: A YAML file's path, a dict of its keys, or a `RunConfig`.
      model: Stands in for `base_model`'s config.json.
      params: Stand in for `base_model`'s weights.
      tokenizer: A transformers tokenizer, in place of `base_model`'s.
      **keys: Keys that add to or replace those of `config`.

    Example:
      >>> learner = easydel_like.Learner("job.yaml")
      >>> _ = learner.forward_backward([{"prompt": "2 + 2 =", "completion": " 4"}])
      >>> metrics = learner.optim_step(learning_rate=1e-4)
    """

    def __init__(
        self,
        config: ConfigSource | None = None,
        *,
        model: LanguageModel | None = None,
        params: Tree = None,
        tokenizer: Tokenizer | None = None,
        **keys: Any,
    ) -> None:
        config = read_config(config, keys, needs_base=model is None or params is None)
        hosts.start_runtime()
        model_config = model.config if model else None
        config = with_auto_chosen(config, model_config, tokenizer)
        assembly = assembly_for_own_loop(config, model_config, params, tokenizer)
        job = hosts.together(make_job, assembly.config, assembly.spec)
        self._base = BaseLearner(assembly, job)
        self._updater = Updater(job, _dials_at(job, job.config.learning_rate))
        self._apply = jax.jit(
            functools.partial(_apply, job),
            donate_argnums=0,
            out_shardings=(shardings(self._updater.abstract_state), self._updater.replicated),
            compiler_options=compiler_options(job.mesh),
        )
        self._scorer = Scorer(job)
        self._recorder = Recorder(job)
        self._objectives: list[_Objective] = []
        self._identity = uuid.uuid4().hex
        self._passes = 0  # since the last update
        self._sample_calls = 0
        with advising(job):
            self._base.check_kernels(decodes=not job.arch.gives_score)
            self._base.start(self._updater)

    @property
    def config(self) -> RunConfig:
        """The configuration, with the mesh and every `auto` filled in."""
        return self._base.job.config

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The model's tokenizer, with its added tokens and its chat template."""
        return self._base.assembly.assets.tokenizer

    @property
    def params(self) -> Tree:
        """The current weights, with adapters as `LoraWeight` leaves. An update replaces them."""
        return self._base.params

    @property
    def step(self) -> int:
        """The updates made so far."""
        return int(self._state.step)

    def forward_backward(
        self, examples: Sequence[Mapping[str, Any]], objective: TrainingObjective | None = None
    ) -> list[LogProbs]:
        """Adds the examples' gradient to that of the next update.

        Args:
          examples: Rows of data, or dicts as `preprocess --json` prints them: `input_ids`, `labels`
            and perhaps `weights`, which are one for each token and may have either sign.
          objective: What to minimise. By default it is -Σ weight × log p, unless the configuration
            chooses another method.

        Returns:
          For each example, the log-probabilities of its supervised tokens. A pair has a list of
          two such arrays.
        """
        _, read, gradient = self._objective(objective)
        call = read(examples)
        job = gradient.job
        by_group: dict[int, list[np.ndarray]] = {}
        with advising(job):
            for update in call.micro_batches():
                batch = device_batch(update, call.shape, job.mesh)
                frozen = self._base.weights.frozen
                values = gradient.add(self._state, frozen, batch, call.shape, self._passes)
                by_group |= by_example(update, call.shape, values)
                self._passes += 1
        return call.of_supervised(by_group)

    def optim_step(self, learning_rate: float | None = None) -> Record:
        """Divides the gradient by the supervised tokens since the last update, and applies it.

        An objective's own `normalizers` take the place of that count.

        Args:
          learning_rate: The rate of this update. By default it is the configuration's.

        Returns:
          `loss`, `grad_norm` before clipping, and the other metrics of a line of `metrics.jsonl`.
        """
        rate = self.config.learning_rate if learning_rate is None else float(learning_rate)
        if not 0 <= rate < math.inf:
            raise UserError(f"learning_rate is {rate}: expected a finite number, 0 or more.")
        if not self._passes:
            raise UserError("There is no gradient. Call forward_backward before each optim_step.")
        hosts.require_agreement({"learning_rate": rate})
        terms = []
        record: Record = {}
        for gradient in (each.gradient for each in self._objectives if each.gradient.sums):
            own_terms, own = gradient.finish()
            terms += own_terms
            record |= own | {name: own[name] + record.get(name, 0) for name in ADDED_UP}
        self._passes = 0
        with advising(self._base.job), jax.set_mesh(self._base.job.mesh):
            state, metrics = self._apply(self._state, terms, np.float32(rate))
            self._base.set_state(state)
            metrics = jax.device_get(metrics)
        if metrics.skipped_in_a_row:
            log.warning("Step %d was skipped: its gradient is not finite.", self.step)
        return {"step": self.step} | record | self._recorder.of_update(metrics)

    def log_probs(self, examples: Sequence[Mapping[str, Any]]) -> list[LogProbs]:
        """Returns what `forward_backward` would, with no gradient and no dropout.

        Args:
          examples: As in `forward_backward`.
        """
        call = self._objective(None).read(examples)
        by_group: dict[int, list[np.ndarray]] = {}
        with advising(self._base.job):
            for update in call.micro_batches():
                by_group |= self._scorer(self.params, OtherWeights(), update, call.shape)
        return call.of_supervised(by_group)

    def sample(
        self,
        prompts: Prompts,
        sampling: Sampling = Sampling(temperature=1.0),  # noqa: B008
        *,
        samples: int = 1,
        chat: bool | None = None,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Answer]:
        """Is `easydel_like.sample` with the current weights. Each call draws afresh, from `seed`.

        Returns:
          The answers to the first prompt, then those to the second, and so on.
        """
        form = PromptFormat(chat, tools, chat_template_kwargs)
        assets = self._base.assembly.assets
        request = Request.of(assets, prompts, form, sampling, self.config.seed, samples)
        hosts.require_agreement({"the digest of the prompts": request.digest})
        self._sample_calls += 1
        with advising(self._base.job):
            return self._base.answers(request, call=self._sample_calls)

    def encode(
        self, prompt: Prompt, *, chat: bool | None = None, tools: Tools | None = None
    ) -> list[int]:
        """Returns the ids that `sample` continues, to put before an answer's own.

        The list holds the prompt's images, and `ids + answer.ids` keeps them.

        Args:
          prompt: A text or a list of messages.
          chat: Whether a text is a user's turn. By default it is, if there is a chat template.
          tools: Those that `sample` is given.
        """
        return prompt_ids(self._base.assembly.assets, prompt, PromptFormat(chat, tools))

    def save(self, folder: str | os.PathLike[str], *, merge: bool = False) -> None:
        """Exports the current weights: the adapter, or the whole model if there is none.

        It replaces an earlier export of this learner, and never a file of the user's.

        Args:
          folder: Where to write.
          merge: Whether to merge the adapter into its base, and write the whole model.
        """
        base = self._base
        origin = Origin(self._identity, self._identity, self.step)
        exporter = Exporter(self.config, base.assembly, base.weights, origin, "Learner", {})
        exporter.write(as_path(folder), merge=merge)

    def save_state(self, folder: str | os.PathLike[str]) -> str:
        """Writes a checkpoint of the weights and the optimiser, between two updates.

        Args:
          folder: It gets the subfolder `checkpoint-N`, for the present step.

        Returns:
          That subfolder.
        """
        if self._passes:
            raise UserError("A checkpoint holds no gradient. Call optim_step before save_state.")
        return str(saved_state.save(self._base, as_path(folder), self._sample_calls))

    def load_state(self, folder: str | os.PathLike[str]) -> None:
        """Goes back to a checkpoint, after which the same calls give the same results.

        Args:
          folder: A checkpoint, or a folder of them, of which the newest is read.
        """
        abstract = self._updater.abstract_state
        self._sample_calls = saved_state.load(self._base, as_path(folder), abstract)
        self._passes = 0
        for each in self._objectives:
            each.gradient.clear()

    @property
    def _state(self) -> TrainState:
        assert self._base.state is not None
        return self._base.state

    def _objective(self, given: TrainingObjective | None) -> _Objective:
        """Returns what is kept for an objective. An equal one shares its sums and its programs."""
        for known in self._objectives:
            if _is_same(known.given, given):
                return known
        base = self._base
        job = base.job
        others = base.others
        if given is not None:
            check_objective(given)
            job = hosts.together(make_job, job.config, job.spec, given)
            others = OtherModels(job, base.assembly.source)
        kept = _Objective(
            copy.copy(given), ExampleReader(job, self.tokenizer), Accumulator(job, others)
        )
        self._objectives.append(kept)
        return kept


def _is_same(known: TrainingObjective | None, given: TrainingObjective | None) -> bool:
    if known is None or type(known) is not type(given):
        return known is given
    then, now = vars(known), vars(given)
    return then.keys() == now.keys() and all(
        then[name] is now[name] or np.array_equal(then[name], now[name]) for name in then
    )


def _apply(
    job: Job,
    state: TrainState,
    terms: Sequence[tuple[Tensors, Float[Array, ""]]],
    rate: Float[Array, ""],
) -> tuple[TrainState, UpdateMetrics]:
    grads = functools.reduce(optax.tree.add, (optax.tree.scale(x, sums) for sums, x in terms))
    return Updater(job, _dials_at(job, rate))(state, grads)


def _dials_at(job: Job, rate: Float[Array, ""] | float) -> Dials:
    return Dials.of(job, 1)._replace(schedule=make_schedule(1, 1, "constant").replace(peak=rate))  # type: ignore[attr-defined]
