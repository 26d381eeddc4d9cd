"""SmolLM2-135M learns by GRPO to multiply with a tool, and to repeat its result, on a CPU."""

import random
import statistics

import easydel_like

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 4
LONGEST = 80


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a * b


def question(a, b):
    return {"role": "user", "content": f"What is {a} times {b}?"}


def worked_example(a, b):
    """This model has never seen a call, and must make one by chance before it can be rewarded."""
    call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
    return [
        question(a, b),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "multiply", "content": str(a * b)},
        {"role": "assistant", "content": f"It is {a * b}."},
    ]


# After the last of these, the untrained model mostly guesses.
START = [*worked_example(412, 57), *worked_example(38, 905), question(2, 3)]
START.append({"role": "assistant", "content": "It is 6."})


def row(seed):
    a, b = random.Random(seed).sample(range(100, 1000), 2)
    return {"prompt": [*START, question(a, b)], "product": str(a * b)}


def reward(completions, product, **_):
    """Half for a call that gives the product, and half for saying it in the last turn."""
    rewards = []
    for messages, right in zip(completions, product, strict=True):
        has_called = any(x["role"] == "tool" and x["content"] == right for x in messages)
        has_said = messages[-1]["role"] == "assistant" and right in messages[-1]["content"]
        rewards.append((has_called + has_said) / 2)
    return rewards


def accuracy(model):
    answers = easydel_like.generate(
        model,
        [each["prompt"] for each in HELD_OUT],
        tools=[multiply],
        max_new_tokens=LONGEST,
        chat_template="chatml_tools",
        bf16=False,
    )
    pairs = zip(HELD_OUT, answers, strict=True)
    return statistics.fmean(each["product"] in answer for each, answer in pairs)


def train(output_dir):
    easydel_like.train(
        base_model=MODEL,
        chat_template="chatml_tools",  # the model's own template has no place for tools
        datasets=TRAINING,
        output_dir=output_dir,
        rl="grpo",
        tools=[multiply],
        reward_funcs=[reward],
        num_generations=8,
        global_batch_size=16,
        max_completion_length=LONGEST,
        max_steps=STEPS,
        adapter="lora",
        lora_r=16,
        lora_alpha=32,
        lora_target_linear=True,
        learning_rate=5e-4,
        lr_scheduler="linear",
        warmup_steps=0,
        logging_steps=1,
        bf16=False,  # a CPU is faster in float32
        gradient_checkpointing=False,
    )


TRAINING = [row(seed) for seed in range(2 * STEPS)]
HELD_OUT = [row(seed) for seed in range(1000, 1032)]

if __name__ == "__main__":
    print(f"Before: {accuracy(MODEL):.0%} right")
    train("outputs/tools")
    print(f"After: {accuracy('outputs/tools'):.0%} right")
