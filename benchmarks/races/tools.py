"""examples/tools.py against the same job in TRL, and the tokens read in more and more turns."""

import runpy
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

EXAMPLE = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples/tools.py")))
PROMPT = list(range(100, 200))
RESULT = list(range(200, 219))


def run_trl(output_dir: str) -> None:
    """Trains with our template and response template, since the model has neither for tools."""
    import datasets
    import peft
    import transformers
    import trl

    from easydel_like.data.chat.named_templates import TEMPLATES

    tokenizer = transformers.AutoTokenizer.from_pretrained(EXAMPLE.MODEL, padding_side="left")
    tokenizer.chat_template = TEMPLATES["chatml_tools"]
    calls = {"open": "<tool_call>", "close": "</tool_call>", "content": "json", "repeats": True}
    calls["transform"] = {"type": "function", "function": "{content}"}
    tokenizer.response_template = {
        "defaults": {"role": "assistant"},
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {"tool_calls": calls, "content": {"close": "<|im_end|>"}},
    }
    settings = trl.GRPOConfig(
        output_dir,
        num_generations=8,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=4,
        max_completion_length=EXAMPLE.LONGEST,
        max_steps=EXAMPLE.STEPS,
        learning_rate=5e-4,
        lr_scheduler_type="linear",
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
    )
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    trainer = trl.GRPOTrainer(
        EXAMPLE.MODEL,
        EXAMPLE.reward,
        settings,
        datasets.Dataset.from_list(EXAMPLE.TRAINING, on_mixed_types="use_json"),
        processing_class=tokenizer,
        peft_config=lora,
        tools=[EXAMPLE.multiply],
    )
    trainer.train()
    trainer.save_model()


def tokens_read(loaded: Any, turns: int) -> int:
    """Counts at the two compiled programs. Every turn is one token, and a result follows it."""
    from easydel_like import Sampling
    from easydel_like.sampling.sampler import Sampler, SamplerSize

    model, params = loaded
    size = SamplerSize(1, len(PROMPT), has_turns=True)
    every_token = range(model.config.vocab_size)
    sampler = Sampler.of(model, model.mesh_of(params), Sampling(512), size, every_token)
    replier = mock.Mock()
    replier.hears.side_effect = [True] * (turns - 1) + [False]
    replier.replies.return_value = {0: RESULT}
    prefill, decode = sampler.programs.prefill, sampler.programs.decode
    counts = []

    def counting_prefill(params: Any, cache: Any, prompts: Any) -> Any:
        counts.append(prompts.mask.sum())
        return prefill(params, cache, prompts)

    def counting_decode(params: Any, cache: Any, rows: Any, until: Any) -> Any:
        cache, after = decode(params, cache, rows, until)
        counts.append((after.length - rows.length).sum())
        return cache, after

    with mock.patch.dict(vars(sampler.programs), prefill=counting_prefill, decode=counting_decode):
        sampler.complete(params, [PROMPT], [0], replier)
    return int(sum(counts))


def judge(folders: dict[str, str]) -> None:
    import easydel_like

    for side, folder in ({"untrained": EXAMPLE.MODEL} | folders).items():
        print(f"{side}: {EXAMPLE.accuracy(folder):.0%} right", flush=True)
    loaded = easydel_like.AutoEasyDelModelForCausalLM.from_pretrained(EXAMPLE.MODEL)
    for turns in (1, 2, 4, 8, 16):
        print(f"{turns} turn(s): {tokens_read(loaded, turns)} tokens read")


SIDES = {"trl": run_trl, "ours": EXAMPLE.train}
