"""Answers to a few prompts before and after training, for the report."""

from typing import Any

import jax
from etils import epath

from easydel_core.errors import UserError
from easydel_like.data import Examples, PreparedData
from easydel_like.hub.durable import as_json, json_object
from easydel_like.models.generation import Sampling
from easydel_like.reporting.runs import SAMPLES
from easydel_like.training import run_files
from easydel_like.training.tuned import TunedModel


def is_chat(examples: Examples, tokenizer: Any) -> bool | None:
    """Whether the data is in the tokenizer's chat template: it holds what the template puts after a user's words."""
    if not len(examples) or tokenizer is None:
        return None
    words = "\ue000"
    turns = [{"role": "user", "content": words}, {"role": "assistant", "content": words}]
    try:
        between = tokenizer.apply_chat_template(turns, tokenize=False).split(words)[1].split()
    except Exception:  # there is no template, or one that raises what it likes
        return False
    texts = (tokenizer.decode(examples[index].input_ids) for index in {0, len(examples) // 2, len(examples) - 1})
    return bool(between) and any(all(part in text for part in between[:2]) for text in texts)


class Samples:
    def __init__(self, tuned: TunedModel, data: PreparedData) -> None:
        config, examples = tuned.job.config, data.train if data.eval is None else data.eval
        if config.eval_table_size and tuned.tokenizer is None:
            raise UserError("eval_table_size needs a tokenizer, and the model has none. Set tokenizer_config.")
        self._prompts = [(text, tuned.encode(text)) for text in config.sample_prompts]
        for index in range(min(config.eval_table_size, len(examples))):
            ids, supervised = examples[index]
            # Where everything is supervised, the first half serves as the prompt.
            prompt = ids[: supervised.argmax() if supervised.argmax() > 1 else max(len(ids) // 2, 1)].tolist()
            self._prompts.append((tuned.tokenizer.decode(prompt), prompt))

    def record(self, tuned: TunedModel, output_dir: epath.Path, moment: str) -> None:
        """`moment` is "before" or "after"."""
        if not self._prompts:
            return
        answers = tuned.continue_ids([ids for _, ids in self._prompts], Sampling(tuned.job.config.eval_max_new_tokens))
        if jax.process_index() == 0:
            earlier = json_object(output_dir / SAMPLES) if moment == "after" else {}
            known = {sample["prompt"]: sample for sample in earlier.get("samples", [])}
            samples = [
                known.get(prompt, {"prompt": prompt}) | {moment: answer}
                for (prompt, _), answer in zip(self._prompts, answers, strict=True)
            ]
            run_files.write(output_dir, SAMPLES, as_json({"samples": samples}))
