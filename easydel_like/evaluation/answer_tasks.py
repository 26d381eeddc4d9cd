"""Tasks that the model answers in its own words, greedily."""

import dataclasses
import hashlib
from collections.abc import Sequence

from easydel_core.errors import UserError
from easydel_core.lora import Tree
from easydel_like.assembly.assets import ModelAssets
from easydel_like.config import TaskSpec
from easydel_like.config.online import Function
from easydel_like.data import PromptRow
from easydel_like.evaluation.matching import is_right
from easydel_like.evaluation.outcome import Evaluation, ScoredAnswer
from easydel_like.evaluation.tasks import label_of
from easydel_like.rl.metrics import transcript
from easydel_like.rl.reward_functions import RewardFunctions, Sample, TrainerState, unique_names
from easydel_like.sampling.choosing import Sampling
from easydel_like.sampling.files import FilePrompts, read_prompts
from easydel_like.sampling.text import PromptFormat, Request
from easydel_like.step.job import Job


@dataclasses.dataclass(frozen=True)
class AnswerTask:
    """A task's prompts, and what scores the answers: a function, or else the right answers."""

    metric_name: str
    spec: TaskSpec
    assets: ModelAssets
    prompts: FilePrompts
    request: Request
    scoring: RewardFunctions | list[str]

    @property
    def facts(self) -> str:
        """What its score depends on, beside the weights."""
        settings = self.spec.model_dump_json(exclude={"path"})
        content = [(ids, row.columns) for ids, row in zip(*self.prompts, strict=True)]
        return hashlib.sha256(repr([settings, content]).encode()).hexdigest()

    def score(self, job: Job, params: Tree, state: TrainerState) -> Evaluation:
        """Answers and scores every prompt. The record also has what the function logs."""
        answers = self.request.answers(job.spec, params, self.assets, job.config)
        rows = self.prompts.rows
        logged = {}
        expected: Sequence[str | None]
        if isinstance(self.scoring, RewardFunctions):
            scores = self.scoring(list(map(Sample, rows, answers)), state)
            logged = {f"{self.metric_name}/{name}": x for name, x in scores.metrics.items()}
            values, expected = scores.values[:, 0].tolist(), [None] * len(rows)
        else:
            pairs = zip(answers, self.scoring, strict=True)
            values = [float(is_right(self.spec, answer.content, right)) for answer, right in pairs]
            expected = self.scoring
        prompts = [row.last_words for row in rows]
        scored = list(map(ScoredAnswer, prompts, map(transcript, answers), expected, values))
        evaluation = Evaluation.of_task(self.metric_name, scored)
        return evaluation._replace(record=logged | evaluation.record)


def load_answer_task(
    spec: TaskSpec, assets: ModelAssets, positions: int | None, tools: Sequence[Function] = ()
) -> AnswerTask:
    """Reads a task. `positions` is the most tokens that the model can hold, if it has a limit."""
    source = spec.model_dump(include={"path", "name", "split"}) | {"field": spec.field_context}
    form = PromptFormat(spec.chat, tools or None)
    prompts = read_prompts(source, assets, form)
    sampling = Sampling(spec.max_new_tokens, stop=spec.stop)
    request = prompts.request(assets, form, sampling, seed=0, samples=1)
    rows = prompts.rows
    length, where = max((len(ids), row.where) for ids, row in zip(*prompts, strict=True))
    if positions and length + spec.max_new_tokens > positions:
        raise UserError(
            f"{where} has {length:,} tokens, and with its answer would exceed "
            f"the model's {positions:,} positions. Lower the task's max_new_tokens."
        )
    scoring: RewardFunctions | list[str]
    if spec.function is None:
        name = str(spec.metric)
        scoring = [_right_answer(row, spec) for row in rows]
    else:
        (name,) = unique_names([spec.function])
        scoring = RewardFunctions({name: spec.function}, "eval_tasks")
        scoring.check_columns(list({name: None for row in rows for name in row.columns}))
    return AnswerTask(f"eval_{label_of(spec)}_{name}", spec, assets, prompts, request, scoring)


def _right_answer(row: PromptRow, spec: TaskSpec) -> str:
    answer = row.columns.get(spec.field_answer, row.answer)
    if isinstance(answer, bool) or not isinstance(answer, str | int | float):
        raise UserError(
            f"{row.where} has no text or number in {spec.field_answer!r}. Set field_answer to one "
            f"of {list(row.columns)}."
        )
    return str(answer)
