"""SmolVLM-256M learns to say what lies in each corner of a generated picture, on a CPU."""

import random
import statistics

from PIL import Image, ImageDraw

import easydel_like

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"size": {"longest_edge": 512}}  # by default a picture is enlarged to 17 tiles
CORNERS = {
    "top left": (128, 128),
    "top right": (384, 128),
    "bottom left": (128, 384),
    "bottom right": (384, 384),
}
COLOURS = ["red", "green", "blue", "yellow", "purple", "black"]
SIDES = {"circle": 90, "square": 4, "triangle": 3}


def picture_and_chat(seed):
    """Draws a shape in each corner, and asks for each in a random order."""
    rng = random.Random(seed)
    picture = Image.new("RGB", (512, 512), "white")
    messages = []
    for corner in rng.sample(list(CORNERS), 4):
        colour, shape = rng.choice(COLOURS), rng.choice(list(SIDES))
        x, y = (middle + rng.randint(-25, 25) for middle in CORNERS[corner])
        circle = (x, y, rng.randint(60, 95))
        ImageDraw.Draw(picture).regular_polygon(circle, SIDES[shape], fill=colour)
        question = f"Name the colour and the shape at the {corner}."
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": f"A {colour} {shape}."})
    return {"images": [picture], "messages": messages}


def first_question(row):
    text = {"type": "text", "text": row["messages"][0]["content"]}
    return [{"role": "user", "content": [{"type": "image", "image": row["images"][0]}, text]}]


def accuracy(answers):
    """An answer is right if it names the colour and the shape, and no others, in any wording."""

    def named(text):
        return {word for word in (*COLOURS, *SIDES) if word in text.lower()}

    truths = (row["messages"][1]["content"] for row in HELD_OUT)
    return statistics.fmean(named(a) == named(b) for a, b in zip(answers, truths, strict=True))


def answers_of(model):
    questions = [first_question(row) for row in HELD_OUT]
    keys = {"bf16": False, "processor_kwargs": ONE_TILE}
    return easydel_like.generate(model, questions, max_new_tokens=12, **keys)


def train(output_dir):
    easydel_like.train(
        base_model=MODEL,
        processor_kwargs=ONE_TILE,
        datasets=TRAINING,
        output_dir=output_dir,
        adapter="lora",
        lora_r=16,
        lora_alpha=32,
        lora_target_linear=True,
        learning_rate=1e-3,
        lr_scheduler="linear",
        warmup_steps=0,
        num_epochs=1,
        global_batch_size=4,
        bf16=False,  # a CPU is faster in float32
        gradient_checkpointing=False,
    )


TRAINING = [picture_and_chat(seed) for seed in range(64)]
HELD_OUT = [picture_and_chat(seed) for seed in range(1000, 1032)]

if __name__ == "__main__":
    print(f"Before: {accuracy(answers_of(MODEL)):.0%} right")
    train("outputs/pictures")
    print(f"After: {accuracy(answers_of('outputs/pictures')):.0%} right")
