"""The library's verbs. Each is also a command."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from easydel_core.errors import UserError
from easydel_like.config import RunConfig, load_config
from easydel_like.config.loading import ConfigSource, read_config
from easydel_like.console import log
from easydel_like.hub.files import ModelFiles, as_path
from easydel_like.hub.writing import USAGE, holds_export
from easydel_like.planning.advice import advice_for, is_out_of_memory
from easydel_like.planning.plan import Plan, compile_plan
from easydel_like.planning.search import search
from easydel_like.planning.slices import slice_devices
from easydel_like.reporting.callback import Callback, Record
from easydel_like.training import exporting, hosts, storage, trainer
from easydel_like.training.destination import exporting_to
from easydel_like.training.job import SEARCHED_KEYS, Job, make_job
from easydel_like.training.opening import keys_of_adapter, open_model, without_master_weights
from easydel_like.training.release import releasing_arrays
from easydel_like.training.result import TrainResult
from easydel_like.training.tuned import tokenizer_for

Path = str | os.PathLike[str]


class Trainer(trainer.Trainer):
    """Trains, evaluates, generates and saves with the weights kept on the devices in between.

    `model` and `params` stand in for `base_model`, which may then be left out, and `tokenizer` for its tokenizer.
    """

    def __init__(self, config: ConfigSource, **options: Any) -> None:
        needs_base = options.get("model") is None or options.get("params") is None
        config = read_config(config, {}, needs_base=needs_base)
        hosts.start_runtime()
        if keys := [key for key in SEARCHED_KEYS if getattr(config, key) == "auto"]:
            model = options.get("model")
            found = search(_job_maker(config, None, model and model.config, options.get("tokenizer")), config, keys)
            log.info("Chosen for `auto`: %s", ", ".join(f"{key}: {value}" for key, value in found.settings.items()))
            config = read_config(config, found.settings | {"micro_batch_size": None}, needs_base=needs_base)
        super().__init__(config, **options)

    @releasing_arrays()
    def train(self, resume_from_checkpoint: Path | bool | None = None) -> TrainResult:
        with _advising(self.job):
            return super().train(resume_from_checkpoint)


@contextlib.contextmanager
def _advising(job: Job) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not is_out_of_memory(error):
            raise
        advice = "".join(f"\n  - {line}" for line in advice_for(job))
        raise UserError(f"Out of memory: {str(error).splitlines()[0][:200]}\nTo make it fit:{advice}") from None


@releasing_arrays()
def train(config: ConfigSource | None = None, /, *, callbacks: Iterable[Callback] = (), **keys: Any) -> TrainResult:
    """Runs a job from a YAML file or a dict; keyword arguments add or replace keys."""
    return Trainer(load_config(config, **keys), callbacks=callbacks).train()


@releasing_arrays()
def evaluate(config: ConfigSource | None = None, /, **keys: Any) -> Record:
    """Measures `base_model`, with `lora_model_dir` if it is set, on the held-out data and the tasks.

    With neither, it measures on `datasets`.
    """
    settings = load_config(config, **keys)
    if not (settings.test_datasets or settings.val_set_size or settings.eval_tasks):
        log.info("There is no test_datasets, val_set_size or eval_tasks, so the figures are of `datasets`.")
        settings = settings.replace(test_datasets=settings.datasets)
    if not settings.val_set_size:
        settings = settings.replace(datasets=[])
    if settings.lora_model_dir:
        own = keys_of_adapter(ModelFiles(settings.lora_model_dir))
        settings = load_config(
            settings, **{key: own[key] for key in own.keys() - settings.model_fields_set if own[key]}
        )
    elif holds_export(as_path(settings.output_dir)) and ModelFiles(settings.base_model).find(USAGE) is None:
        key = "lora_model_dir" if settings.adapter else "base_model"
        log.warning("This measures the model before training. For the result, set %s to %s.", key, settings.output_dir)
    hosts.start_runtime()
    evaluator = Trainer(without_master_weights(settings))
    with _advising(evaluator.job):
        return evaluator.evaluate()


@releasing_arrays()
def generate(source: Path, prompts: Any, *, base_model: str | None = None, **options: Any) -> Any:
    """Answers with a model, an adapter, a checkpoint or a run's output folder.

    `prompts` is a text or a list of messages, or a list of those. `options` are `max_new_tokens`, `temperature`
    (0 is greedy), `top_k`, `top_p`, `seed` and `chat`, and any key of the run configuration.
    """
    hosts.start_runtime()
    keys = {name: options.pop(name) for name in list(options) if name in RunConfig.model_fields and name != "seed"}
    tuned = open_model(source, for_inference=True, **keys | ({"base_model": base_model} if base_model else {}))
    with _advising(tuned.job):
        return tuned.generate(prompts, **options)


@releasing_arrays()
def export(source: Path, out: Path, *, merge: bool = False, **keys: Any) -> None:
    """Writes a checkpoint or an adapter as PEFT or Hugging Face files. `keys` may set `export_dtype` and so on."""
    hosts.start_runtime()
    folder, overwrite = as_path(out), keys.pop("overwrite_output_dir", False)
    merge = bool(keys.pop("merge_lora", False)) or merge
    tuned = open_model(source, **keys)
    if "export_dtype" in keys and tuned.job.adaptation and not merge:
        raise UserError("An adapter is always written in float32. Add --merge, or leave the dtype out.")
    with exporting_to(folder, tuned.job.config, tuned.assets, None, overwrite=overwrite):
        storage.probe(folder)
        exporting.export(tuned, folder, merge=merge)
    log.info("Saved the %s to %s.", "adapter" if tuned.job.adaptation and not merge else "model", folder)


def plan(config: ConfigSource | None = None, /, *, tpu: str, auto: bool = False, **keys: Any) -> Plan:
    """Compiles the step that `train` would run, for a slice such as "v4-32". It needs only the model's config.json.

    With `auto`, it searches for the fastest settings that fit and leave the maths as it is.
    """
    settings = load_config(config, **keys)
    job_for = _job_maker(settings, slice_devices(tpu))
    searched = [key for key in (*SEARCHED_KEYS, "use_scan_mlp") if auto or getattr(settings, key) == "auto"]
    return search(job_for, settings, searched) if searched else compile_plan(job_for(settings))


def _job_maker(config: RunConfig, devices: Any, model: Any = None, tokenizer: Any = None) -> Any:
    model = model or ModelFiles(config.base_model, config.revision_of_model).model_config()
    model, grown = model.replace(**config.overrides_of_model_config), None
    if config.special_tokens or config.tokens or tokenizer is not None:
        try:
            grown = tokenizer_for(config, model, tokenizer)[1]
        except UserError:
            log.info("There is no tokenizer, so the plan assumes that special_tokens and tokens add nothing.")
    return lambda settings: make_job(settings, model, devices, grown_vocabulary=grown)
