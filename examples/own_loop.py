"""SmolLM2-135M learns by a hand-written RL loop to say which of two numbers is larger, on a CPU."""

import random
import re
import statistics

from easydel_like import Learner, Sampling

STEPS = 24
PROMPTS = 8
SAMPLES = 8

learner = Learner(
    base_model="HuggingFaceTB/SmolLM2-135M-Instruct",
    adapter="lora",
    lora_r=16,
    lora_alpha=32,
    lora_target_linear=True,
    bf16=False,  # a CPU is faster in float32
    global_batch_size=4,  # the rows of one pass
)


def question(first, second):
    return f"Which is larger, {first} or {second}? Reply with the number only."


def reward(answer, pair):
    """1 if the reply's first number is the larger one, and 0.3 more if it says nothing else."""
    found = re.search(r"\d+", answer.text)
    return float(bool(found) and int(found[0]) == max(pair)) + 0.3 * answer.text.isdecimal()


def held_out_accuracy():
    answers = learner.sample([question(*pair) for pair in held_out], Sampling(max_new_tokens=8))
    return statistics.fmean(reward(*both) >= 1 for both in zip(answers, held_out, strict=True))


rng = random.Random(0)
pairs = [(small, large) for small in range(10, 100) for large in range(small + 1, 100)]
pairs = [rng.sample(pair, 2) for pair in rng.sample(pairs, 64 + STEPS * PROMPTS)]
held_out = pairs[:64]
print(f"Before: {held_out_accuracy():.0%} right")

for step in range(STEPS):
    batch = pairs[64 + step * PROMPTS :][:PROMPTS]
    prompts = [learner.encode(question(*pair)) for pair in batch]
    answers = learner.sample(prompts, Sampling(max_new_tokens=8, temperature=1.0), samples=SAMPLES)
    examples = []
    rewards = [reward(answer, batch[n // SAMPLES]) for n, answer in enumerate(answers)]
    for n, answer in enumerate(answers):
        prompt = prompts[n // SAMPLES]
        advantage = rewards[n] - statistics.fmean(rewards[n - n % SAMPLES :][:SAMPLES])
        ids = prompt + answer.ids
        labels = [-100] * len(prompt) + answer.ids
        examples.append({"input_ids": ids, "labels": labels, "weights": [advantage] * len(ids)})
    learner.forward_backward(examples)
    learner.optim_step(learning_rate=5e-4 * (1 - step / STEPS))
    print(f"Step {step + 1}: mean reward {statistics.fmean(rewards):.2f}")

print(f"After: {held_out_accuracy():.0%} right")
learner.save("outputs/own_loop")
