"""Each front end names all of a script's mistakes at once, and ignores none of its overrides."""

from functools import partial

import pytest

from easydel_like import CausalLanguageModelTrainer, TrainArguments, UserError, load_config
from easydel_like import SFTTrainer as EasyDelSFTTrainer
from easydel_like.compat.trl import method_configs
from easydel_like.trl import DatasetConfig, DPOTrainer, LoraConfig, SFTConfig, SFTTrainer
from support import token_rows, write_model

ROWS = token_rows()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return str(write_model(tmp_path_factory.mktemp("refusals") / "base"))


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_one_line_each(caught, *names):
    lines = str(caught.value).splitlines()
    assert [name for name in names if not any(name in line for line in lines)] == []
    assert len(lines) == len(names), lines


def arguments(base, kind=TrainArguments, **fields):
    return kind("run", 1, model_huggingface_repo_id=base, use_wandb=False, **fields)


def test_yaml_keys_are_all_refused_at_once():
    with pytest.raises(UserError) as caught:
        load_config(
            base_model="any",
            lisa_n_layers=2,
            gptq=True,
            learnig_rate=1,
            sequence_len=-1,
            save_interval="soon",
            plugins=["Spectrum"],
            optim_args={"rank": 1, "scale": 2},
            fsdp_config={"odd": 1},
            datasets=[{"path": "a", "shards": 2, "feild": "text"}],
        )
    assert_one_line_each(
        caught,
        *("lisa_n_layers", "gptq", "learnig_rate", "sequence_len", "save_interval", "Spectrum"),
        *("optim_args.rank", "optim_args.scale", "fsdp_config.odd", "shards", "feild"),
    )


def test_trl_settings_are_all_refused_at_once(base):
    args = SFTConfig(
        eval_delay=3,
        ignore_data_skip=True,
        loss_type="focal",
        eval_strategy="no",
        save_strategy="best",
        optim="galore",
        report_to="mlflow",
        merge_lora=True,
        model_init_kwargs={"hiden_size": 3},
    )
    peft_config = LoraConfig(bias="all", lora_bias=True)
    with pytest.raises(UserError) as caught:
        SFTTrainer(
            base, args, len, ROWS, peft_config=peft_config, compute_metrics=len, pakcing=True
        )
    assert_one_line_each(
        caught,
        *(
            "eval_delay",
            "ignore_data_skip",
            "focal",
            "best",
            "galore",
            "mlflow",
            "hiden_size",
            "sets bias",
            "lora_bias",
        ),
        *("data_collator", "compute_metrics", "pakcing"),
    )


def test_easydel_settings_are_all_refused_at_once(base):
    settings = arguments(
        base,
        step_start_point=3,
        neftune_noise_alpha=-5,
        scheduler="steps",
        truncation_mode="middle",
        extra_optimizer_kwargs={"b3": 1},
        weight_decay=-1,
        do_eval=True,
    )
    with pytest.raises(UserError) as caught:
        EasyDelSFTTrainer(settings, None, ROWS, pakcing=True)
    assert_one_line_each(
        caught,
        "step_start_point",
        "neftune",
        "scheduler",
        "middle",
        "b3",
        "weight_decay",
        "do_eval",
        "pakcing",
    )


@pytest.mark.parametrize(
    ("make", "refused"),
    [(SFTConfig, "eval_delay"), (partial(TrainArguments, "run", 1), "step_start_point")],
)
def test_a_misspelt_field_does_not_hide_the_others(make, refused):
    with pytest.raises(UserError) as caught:
        make(learnig_rate=1, sead=2, **{refused: 5})
    assert_one_line_each(caught, "learnig_rate", "sead", refused)


@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (lambda: SFTConfig(loss_fn=len), "TrainingObjective"),
        (lambda: SFTConfig(sweep=True), r"help\(\) lists"),
        (lambda: DatasetConfig("a", weight=2), "It has columns, .*fraction"),
    ],
)
def test_a_name_that_is_no_typing_slip_gets_a_remedy_and_no_near_name(make, remedy):
    with pytest.raises(UserError, match=remedy) as caught:
        make()
    assert "Did you mean" not in str(caught.value)


@pytest.mark.parametrize("name", method_configs.REFUSED)
def test_each_refused_field_of_a_method_has_a_remedy(base, name):
    with pytest.raises(UserError, match=rf"{name} is not supported\. (?!Remove)\w+"):
        DPOTrainer(base, train_dataset=ROWS, **{name: 1})


def test_trl_overrides_are_refused_even_from_a_mixin(base):
    class Weighted:
        def compute_loss(self, *_, **__): ...

    class Mine(Weighted, SFTTrainer):
        def create_optimizer(self): ...
        def get_train_dataloader(self): ...
        def evaluate(self): ...

    with pytest.raises(UserError) as caught:
        Mine(base, SFTConfig(eval_strategy="epoch"), None, ROWS, ROWS)
    assert_one_line_each(
        caught, "Mine.compute_loss", "create_optimizer", "get_train_dataloader", "Mine.evaluate"
    )


@pytest.mark.parametrize(
    "name", ["compute_loss", "compute_metrics", "lr_scheduler", "train_dataset", "model"]
)
def test_what_is_assigned_to_a_trl_trainer_is_refused_before_training(base, name, tmp_path):
    trainer = SFTTrainer(base, train_dataset=ROWS)
    setattr(trainer, name, object())
    with pytest.raises(UserError, match=f"SFTTrainer.{name} is overridden or assigned"):
        trainer.train()
    assert list(tmp_path.iterdir()) == []


def test_a_subclass_that_only_adds_to_the_trainer_is_accepted(base):
    class Mine(SFTTrainer):
        def __init__(self, model, **keywords):
            super().__init__(model, **keywords)
            self.train_dataset = keywords["train_dataset"]
            self.compute_metrics = None

        def evaluate(self):
            return {"score": 1}

    trainer = Mine(base, train_dataset=ROWS)
    with pytest.raises(UserError, match="has no checkpoint"):  # the next check after the overrides
        trainer.train(resume_from_checkpoint=True)


def test_easydel_takes_float16_and_neftune(base, messages):
    settings = arguments(base, dtype="float16", neftune_noise_alpha=5)
    config = EasyDelSFTTrainer(settings, None, ROWS).config
    assert (config.bf16, config.export_dtype, config.neftune_noise_alpha) == (True, "float16", 5)
    assert "fp16 runs as bf16" in messages.text
    trainer = EasyDelSFTTrainer(settings, None, ROWS, neftune_noise_alpha=2)
    assert trainer.config.neftune_noise_alpha == 2


def test_easydel_overrides_are_refused(base):
    class Arguments(TrainArguments):
        def get_optimizer_and_scheduler(self, steps): ...

    class Mine(CausalLanguageModelTrainer):
        def configure_functions(self): ...
        def create_collate_function(self): ...

    with pytest.raises(UserError) as caught:
        Mine(arguments(base, Arguments), ROWS)
    assert_one_line_each(
        caught, "get_optimizer_and_scheduler", "configure_functions", "create_collate_function"
    )
    trainer = CausalLanguageModelTrainer(arguments(base), ROWS)
    trainer.tx = object()
    with pytest.raises(UserError, match=r"tx is overridden or assigned.*optax"):
        trainer.train()
