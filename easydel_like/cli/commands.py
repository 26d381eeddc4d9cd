"""The commands. Each parses its arguments, calls the library and prints."""

import itertools
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import easydel_like
from easydel_like.runtime.environment import leave_chips_free

if TYPE_CHECKING:
    from easydel_like.config import RunConfig
    from easydel_like.training.result import TrainResult

HLO_START = b"HloModule "

app = typer.Typer(
    help=(
        "Fine-tune Hugging Face language models on TPUs. "
        "Any key of CONFIG can be overridden: --learning-rate 1e-4."
    ),
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
# A command that hands its unknown flags on as keys of the configuration.
command_with_overrides = app.command(
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True}
)
Config = Annotated[
    str,
    typer.Argument(
        metavar="CONFIG",
        help="A YAML file with axolotl's keys; see docs/reference/configuration.md.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON alone on standard output.")]

Sweep = Annotated[
    str | None,
    typer.Option(
        metavar="FILE", help="A list of values for each key. Every combination is a trial."
    ),
]
Halving = Annotated[
    int | None,
    typer.Option(
        min=2, metavar="N", help="Of a sweep: at each comparison, only the best 1/N go on."
    ),
]
TrialsPerStep = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Of a sweep: by default, as many as are faster and fit."),
]


def _sweep_options(sweep: str | None, **options: int | None) -> dict[str, Any]:
    if not sweep and any(options.values()):
        raise easydel_like.UserError("--halving and --trials-per-step go with --sweep FILE.")
    return options


def _overrides(context: typer.Context) -> dict[str, Any]:
    from easydel_like.cli.overrides import parse_overrides

    return parse_overrides(context.args)


def _config(path: str, context: typer.Context) -> "RunConfig":
    return easydel_like.load_config(path, **_overrides(context))


def _print(text: object) -> None:
    """Prints on the first host only."""
    import jax

    if jax.process_index() == 0:
        print(text)


def _require_place_for_hlo(path: Path) -> None:
    """Refuses a path that cannot be written, or that holds anything but an earlier dump."""
    if not path.parent.is_dir():
        raise easydel_like.UserError(f"--dump-hlo: there is no folder {path.parent}. Create it.")
    if path.is_dir():
        raise easydel_like.UserError(f"--dump-hlo: {path} is a folder. Name a file.")
    if not path.is_file():
        return
    with path.open("rb") as file:
        start = file.read(len(HLO_START))
    if start not in (b"", HLO_START):
        problem = f"--dump-hlo would replace {path}, which is not an earlier dump."
        raise easydel_like.UserError(f"{problem} Choose another file.")


def _print_version(asked: bool) -> None:
    if asked:
        print(easydel_like.__version__)
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Takes the options that come before a command."""


@command_with_overrides
def train(
    context: typer.Context,
    config: Config,
    sweep: Sweep = None,
    halving: Halving = None,
    trials_per_step: TrialsPerStep = None,
    as_json: Json = False,
) -> None:
    """Train, and write an adapter or a model to output_dir.

    Override any key after CONFIG, as in --learning-rate 1e-4 --sharding-array 1,4,2,1.
    """
    from easydel_like.console import outliving_terminal

    def show(result: "TrainResult") -> None:
        if as_json:
            outcome = {"output_dir": result.output_dir, "stopped_by": result.stopped_by}
            _print(json.dumps(outcome | result.metrics))

    options = _sweep_options(sweep, halving=halving, trials_per_step=trials_per_step)
    if sweep:
        ranked = easydel_like.sweep(config, sweep, **options, **_overrides(context))
        with outliving_terminal():
            _print(json.dumps(ranked.to_dict()) if as_json else ranked)
        return
    settings = _config(config, context)
    easydel_like.start_runtime()  # on several hosts it replaces standard output, so it comes first
    with outliving_terminal():
        try:
            show(easydel_like.train(settings))
        except easydel_like.TrainingInterrupted as interrupted:
            show(interrupted.result)
            raise


@command_with_overrides
def preprocess(
    context: typer.Context,
    config: Config,
    show: Annotated[
        int, typer.Option(min=0, metavar="N", help="Print N examples, supervised tokens marked.")
    ] = 0,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print each example's input_ids and labels.")
    ] = False,
) -> None:
    """Tokenise and cache the data, and show what will be learnt."""
    from easydel_like.cli.preprocess import show_data

    show_data(_config(config, context), show, as_json)


@command_with_overrides
def plan(
    context: typer.Context,
    config: Config,
    tpu: Annotated[
        str,
        typer.Option(
            metavar="SLICE", help="The slice, such as v4-32, or several to compare: v4-32,v5e-8."
        ),
    ],
    auto: Annotated[
        bool, typer.Option("--auto", help="Search for the fastest settings that fit.")
    ] = False,
    total_tokens: Annotated[
        float | None,
        typer.Option(
            metavar="N", help="The run's tokens, for its hours. By default, max_steps or the data."
        ),
    ] = None,
    sweep: Sweep = None,
    halving: Halving = None,
    trials_per_step: TrialsPerStep = None,
    as_json: Json = False,
    dump_hlo: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Write the optimised module, and any sampler's to FILE.decode."
        ),
    ] = None,
) -> None:
    """Compile the step for a TPU slice, with no TPU, and say whether it fits.

    It needs only the model's config.json. It exits with 1 if the job fits no slice.
    """
    leave_chips_free()
    slices = tpu.replace(",", " ").split()
    options = _sweep_options(sweep, halving=halving, trials_per_step=trials_per_step)
    if sweep:
        if auto or dump_hlo or len(slices) != 1:
            raise easydel_like.UserError("--sweep takes one slice, and no --auto or --dump-hlo.")
        options |= {"tpu": slices[0], "total_tokens": total_tokens}
        swept = easydel_like.plan_sweep(config, sweep, **options, **_overrides(context))
        print(json.dumps(swept.to_dict()) if as_json else swept)
        raise typer.Exit(0 if swept.fits else 1)
    if dump_hlo and len(slices) > 1:
        raise easydel_like.UserError("--dump-hlo writes one module. Give --tpu one slice.")
    if dump_hlo:
        _require_place_for_hlo(dump_hlo)
    settings = _config(config, context)
    if dump_hlo and settings.is_online:
        _require_place_for_hlo(Path(f"{dump_hlo}.decode"))
    if len(slices) != 1:
        plans = easydel_like.plan(settings, tpu=slices, auto=auto, total_tokens=total_tokens)
        print(json.dumps(plans.to_dict()) if as_json else plans)
        raise typer.Exit(0 if any(each.fits for each in plans.values()) else 1)
    result = easydel_like.plan(settings, tpu=slices[0], auto=auto, total_tokens=total_tokens)
    if dump_hlo and result.hlo:
        dump_hlo.write_text(result.hlo)
        if result.decode_hlo:
            Path(f"{dump_hlo}.decode").write_text(result.decode_hlo)
    elif dump_hlo:
        typer.echo(f"warning: The step did not compile, so {dump_hlo} was not written.", err=True)
    print(json.dumps(result.to_dict()) if as_json else result)
    raise typer.Exit(0 if result.fits else 1)


@command_with_overrides
def evaluate(
    context: typer.Context,
    config: Annotated[
        str,
        typer.Argument(
            metavar="CONFIG...",
            help="A YAML file, or an adapter, a model or a checkpoint. Several are compared.",
        ),
    ],
    answers: Annotated[
        str | None,
        typer.Option(metavar="JSONL", help="A new file for the tasks' answers and their scores."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure loss, perplexity, accuracy and tasks, or compare several results.

    A run's folder is measured on that run's data, or on --test-datasets FILE. A YAML file measures
    its base_model, with the adapter in --lora-model-dir if you give one. Several results, of which
    one may be the word `base`, are measured on the same rows, and each is compared with the first.
    """
    from easydel_like.reporting.metric_names import describes_score, with_interval

    others = list(itertools.takewhile(lambda word: not word.startswith("--"), context.args))
    del context.args[: len(others)]
    if others:
        compared = easydel_like.evaluate([config, *others], answers=answers, **_overrides(context))
        _print(json.dumps(compared.to_dict()) if as_json else compared)
        return
    record = easydel_like.evaluate(config, answers=answers, **_overrides(context))
    names = [name for name in record if not describes_score(name)]
    lines = (f"{name:<27} {with_interval(record, name, '.6g')}" for name in names)
    _print(json.dumps(record) if as_json else "\n".join(lines))


@command_with_overrides
def export(
    context: typer.Context,
    checkpoint: Annotated[
        str, typer.Argument(metavar="CHECKPOINT", help="A checkpoint-N folder, or an adapter.")
    ],
    out: Annotated[str, typer.Argument(metavar="OUT", help="The folder to write.")],
    merge: Annotated[
        bool, typer.Option("--merge", help="Merge the adapter into its base model.")
    ] = False,
    dtype: Annotated[
        str | None, typer.Option(help="float32, bfloat16 or float16; by default the base's.")
    ] = None,
    allow_other_base: Annotated[
        bool,
        typer.Option("--allow-other-base", help="Merge into other weights than it was trained on."),
    ] = False,
) -> None:
    """Write a checkpoint or an adapter as PEFT or Hugging Face files.

    If the base model has moved, add --base-model PATH.
    """
    keys = _overrides(context)
    if dtype:
        keys["export_dtype"] = dtype
    easydel_like.export(checkpoint, out, merge=merge, allow_other_base=allow_other_base, **keys)


@command_with_overrides
def generate(
    context: typer.Context,
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL_OR_OUTPUT_DIR", help="A model, an adapter or a checkpoint."),
    ],
    prompt: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="The text to answer. It may be repeated."),
    ] = None,
    image: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="An image before each --prompt. It may be repeated."),
    ] = None,
    prompts: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A data file. Each row is printed with its answer."),
    ] = None,
    field: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Of FILE; by default prompt, messages or question."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="JSONL", help="A new file for FILE's answers."),
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(help="The most tokens in an answer.")] = 128,
    temperature: Annotated[float, typer.Option(help="Divides the logits; 0 is greedy.")] = 0.0,
    top_k: Annotated[int, typer.Option(help="Sample from this many tokens; 0 is all.")] = 0,
    top_p: Annotated[float, typer.Option(help="Sample from this share of the probability.")] = 1.0,
    min_p: Annotated[float, typer.Option(help="The least share of the top probability.")] = 0.0,
    repetition_penalty: Annotated[float, typer.Option(help="Above 1, against repeats.")] = 1.0,
    stop: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="A text that ends an answer. It may be repeated."),
    ] = None,
    tool: Annotated[
        list[str] | None,
        typer.Option(metavar="MODULE.FUNCTION", help="A tool to call. It may be repeated."),
    ] = None,
    samples: Annotated[int, typer.Option(help="The answers to each prompt.")] = 1,
    seed: Annotated[int, typer.Option(help="The seed of the sampling.")] = 0,
    chat: Annotated[
        bool | None, typer.Option(help="Use the chat template. By default, if training did.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Answer a prompt, or every row of a data file as JSONL."""
    from easydel_like.api.generation import answer_file
    from easydel_like.cli.answers import write_answers
    from easydel_like.io.paths import as_path, require_new_file
    from easydel_like.sampling.text import PromptFormat

    if bool(prompt) == bool(prompts):
        raise easydel_like.UserError("Give either --prompt TEXT or --prompts FILE.")
    if image and not prompt:
        raise easydel_like.UserError("--image goes with --prompt. A FILE has a column `images`.")
    if (field or output) and not prompts:
        raise easydel_like.UserError("--field and --output go with --prompts FILE.")
    sampling = easydel_like.Sampling(
        max_new_tokens, temperature, top_k, top_p, min_p, repetition_penalty, stop or ()
    )
    keys = _overrides(context)
    if not prompt:
        if output:
            require_new_file(as_path(output), "--output")
        entry = {"path": prompts, "field": field}
        form = PromptFormat(chat, tool)
        answered = answer_file(model, entry, form, sampling, seed=seed, samples=samples, keys=keys)
        write_answers(answered, output)
        return
    parts = [{"type": "image", "path": path} for path in image or ()]
    chats = [[{"role": "user", "content": [*parts, {"type": "text", "text": x}]}] for x in prompt]
    answers = easydel_like.sample(
        model,
        chats if image else prompt,
        sampling,
        samples=samples,
        seed=seed,
        chat=chat,
        tools=tool,
        **keys,
    )
    if not as_json:
        _print("\n\n".join(answer.text for answer in answers))
        return
    for number, answer in enumerate(answers):
        turns = {"messages": answer.messages} if answer.messages else {}
        _print(json.dumps({"prompt": prompt[number // samples], "text": answer.text} | turns))


@command_with_overrides
def check(
    context: typer.Context,
    config: Annotated[
        str | None,
        typer.Argument(metavar="[CONFIG]", help="The job to check; by default, common kernels."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Test the devices, the kernels, the hosts and the output folder that are at hand.

    It needs no weights or data. On a pod, run it on every worker. It exits with 1 if a check fails.
    """
    from easydel_like.cli.check import check_machine

    if config and config.startswith("--"):  # with no CONFIG, the first override lands in its place
        context.args.insert(0, config)
        config = None
    result = check_machine(config, _overrides(context))
    _print(json.dumps(result.to_dict()) if as_json else result)
    raise typer.Exit(0 if result.ok else 1)


@app.command()
def upload(
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="A run's folder, or an export.")],
    hub_model_id: Annotated[
        str, typer.Argument(metavar="HUB_MODEL_ID", help="The repository, as OWNER/NAME.")
    ],
    public: Annotated[
        bool, typer.Option("--public", help="Make a new repository public, or allow one that is.")
    ] = False,
) -> None:
    """Upload an export to the Hugging Face hub, without its checkpoints or metrics."""
    print(easydel_like.upload(folder, hub_model_id, private=not public))


@app.command()
def report(
    output_dirs: Annotated[
        list[str], typer.Argument(metavar="OUTPUT_DIR...", help="The folders of the runs.")
    ],
    output: Annotated[
        str | None,
        typer.Option(
            "--output", "-o", help="The page; by default report.html in the first folder."
        ),
    ] = None,
) -> None:
    """Write one self-contained HTML page of a run, or of several side by side."""
    print(easydel_like.report(*output_dirs, output=output))
