"""Preference training, GRPO and a loop of one's own with images, against PyTorch."""

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import easydel_like
from easydel_like import Learner, Sampling, UserError
from families.store import transformers_model
from images.seeing import (
    ANSWERS,
    PLACEHOLDER,
    PROMPTS,
    WIDE,
    assistant,
    torch_log_probs,
    transformers_processor,
    user,
    write_base,
)
from images.store import stored_log_probs
from support import LORA, figures, job_keys, tensors_in, write_rows

pytestmark = pytest.mark.usefixtures("one_device")

RATE = 0.02
SGD = {"optimizer": "sgd", "learning_rate": RATE, "max_grad_norm": 0, "sequence_len": 128}
# The last two have the same tokens, and differ only in their pixels.
ALIKE = [*PROMPTS[1:], [user(WIDE, "Why?")], [user(WIDE.rotate(180), "Why?")]]


def steps_in_torch(model, losses):
    """Returns each loss and its gradient's norm, with a step of plain descent after each."""
    import torch

    optimizer = torch.optim.SGD(model.parameters(), RATE)
    steps = []
    for loss in losses:
        optimizer.zero_grad()
        loss.backward()
        steps.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9).item()))
        optimizer.step()
    return steps


def our_steps(history):
    return list(zip(figures(history), figures(history, "grad_norm"), strict=True))


@pytest.mark.reference
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_dpo_equals_pytorch(tmp_path, name):
    import torch

    base = write_base(tmp_path / "base", name)
    sides = {"chosen": [assistant("Yes, it is.")], "rejected": [assistant("No.")]}
    pairs = [{"prompt": prompt} | sides for prompt in ALIKE]
    keys = job_keys(tmp_path, base, **SGD, rl="dpo", rl_beta=0.1, datasets=[{"data": pairs}])
    history = easydel_like.train(keys, global_batch_size=4).history

    model, processor = transformers_model(base), transformers_processor(base)

    def margins():
        def score(prompt, answer):
            return torch_log_probs(model, processor, prompt, answer).sum()

        return torch.stack([score(x, "Yes, it is.") - score(x, "No.") for x in ALIKE])

    reference = margins().detach()
    losses = (torch.log1p(torch.exp(-0.1 * (margins() - reference))).mean() for _ in range(3))
    np.testing.assert_allclose(our_steps(history), steps_in_torch(model, losses), rtol=2e-3)


@pytest.mark.reference
def test_grpo_equals_pytorch_and_resumes_in_mid_round(tmp_path, base):
    rounds = []

    def judge(completion_ids, number, **_):
        rewards = np.array([np.mean(np.array(ids) < 128) for ids in completion_ids])
        rounds.append((number, completion_ids, rewards))
        return rewards

    rows = [{"prompt": prompt, "number": number} for number, prompt in enumerate(ALIKE)]
    keys = job_keys(tmp_path, base, **SGD, rl="grpo", datasets=[{"data": rows}])
    keys |= {"reward_funcs": [judge], "num_generations": 4, "max_completion_length": 6}
    keys |= {"num_iterations": 2, "max_steps": 4, "save_strategy": "steps", "save_steps": 3}
    history = easydel_like.train(keys).history

    model, processor = transformers_model(base), transformers_processor(base)

    def losses():
        for numbers, completions, rewards in rounds:
            groups = rewards.reshape(-1, 4)
            centred = groups - groups.mean(1, keepdims=True)
            advantages = (centred / (groups.std(1, ddof=1, keepdims=True) + 1e-4)).ravel()
            samples = [(ALIKE[n], ids) for n, ids in zip(numbers, completions, strict=True)]
            old = [torch_log_probs(model, processor, *sample).detach() for sample in samples]
            for _ in range(2):
                total = 0
                for sample, before, advantage in zip(samples, old, advantages, strict=True):
                    ratios = (torch_log_probs(model, processor, *sample) - before).exp()
                    total -= (ratios * advantage).minimum(ratios.clip(0.8, 1.2) * advantage).sum()
                yield total / sum(map(len, completions))

    expected = steps_in_torch(model, losses())
    np.testing.assert_allclose(our_steps(history), expected, rtol=2e-3, atol=1e-5)

    again = {"resume_from_checkpoint": str(tmp_path / "out/checkpoint-3")}
    easydel_like.train(keys | again, output_dir=str(tmp_path / "again"))
    np.testing.assert_equal(tensors_in(tmp_path / "again"), tensors_in(tmp_path / "out"))


@pytest.mark.slow
def test_a_loop_of_ones_own_keeps_a_prompts_images(base):
    learner = Learner(base_model=str(base), load_vision_tower=True, sequence_len=128, **LORA)
    prompt = learner.encode(PROMPTS[0])
    answer = learner.tokenizer.encode(ANSWERS[0] + "<done>")
    labels = [-100] * len(prompt) + answer
    [got] = learner.log_probs([{"input_ids": prompt + answer, "labels": labels}])
    np.testing.assert_allclose(got, stored_log_probs("qwen3_vl")[: len(answer)], atol=2e-4)
    with pytest.raises(UserError, match=r"example 1: it has 0 images, but \d+ of the mark"):
        learner.log_probs([{"input_ids": [*prompt, *answer], "labels": labels}])

    [sampled] = learner.sample([prompt], Sampling(4, temperature=1.0))
    labels = [-100] * len(prompt) + sampled.ids
    [got] = learner.log_probs([{"input_ids": prompt + sampled.ids, "labels": labels}])
    np.testing.assert_allclose(got, sampled.log_probs, atol=2e-4)


@pytest.mark.slow
def test_a_task_is_answered_with_each_rows_image(tmp_path):
    """Each row's answer is what the model says of its image alone, which differs between them."""
    rows = []
    for number, colour in enumerate(["black", "white", "red", "blue"]):
        path = str(tmp_path / f"{number}.png")
        Image.new("RGB", (32, 32), colour).save(path)
        rows.append({"prompt": "?", "image": path, "number": number})
    base = write_base(tmp_path / "base", "idefics3")
    tensors = {name: x * (1 + 20 * ("o_proj" in name)) for name, x in tensors_in(base).items()}
    save_file(tensors, base / "model.safetensors")  # so that the context outweighs the last token
    chats = [[user(Image.open(row["image"]), row["prompt"])] for row in rows]
    expected = [answer.ids for answer in easydel_like.sample(base, chats, Sampling(8))]
    assert len(set(map(tuple, expected))) > 1

    def is_same(completion_ids, number, **_):
        return [float(ids == expected[n]) for ids, n in zip(completion_ids, number, strict=True)]

    path = write_rows(tmp_path / "task.jsonl", rows)
    task = {"path": path, "function": is_same, "max_new_tokens": 8}
    assert easydel_like.evaluate(base_model=str(base), eval_tasks=[task])["eval_task_is_same"] == 1


def test_orpo_learns_the_prompt_but_not_its_placeholders(tmp_path, base):
    pair = {"prompt": PROMPTS[0], "chosen": [assistant("a")], "rejected": [assistant("b")]}
    keys = job_keys(tmp_path, base, rl="orpo", datasets=[{"data": [pair]}], sequence_len=128)
    chosen, _ = easydel_like.Trainer(keys).data.train.group(0).examples
    np.testing.assert_array_equal(chosen.supervised[1:], chosen.input_ids[1:] != PLACEHOLDER)


@pytest.mark.slow
def test_kto_learns_with_images_in_its_mismatched_rows_too(tmp_path, base):
    rows = [
        {"prompt": prompt, "completion": [assistant("Y" * number)], "label": number % 2 == 0}
        for number, prompt in enumerate(ALIKE, start=1)
    ]
    keys = job_keys(tmp_path, base, **LORA, rl="kto", datasets=[{"data": rows}], sequence_len=128)
    first, second = figures(easydel_like.train(keys, global_batch_size=4, max_steps=2).history)
    assert second < first == pytest.approx(0.5)
