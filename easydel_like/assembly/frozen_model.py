"""A second model beside the one that is trained: a teacher, a reference or a reward model."""

import dataclasses
from typing import Self

from easydel_core.errors import UserError
from easydel_like.assembly import weights
from easydel_like.assembly.source import ModelSource
from easydel_like.assembly.spec import ModelSpec
from easydel_like.assembly.tokenizer import tokenizer_for
from easydel_like.assembly.weights import Weights
from easydel_like.config import RunConfig
from easydel_like.data.tokenizer import Tokenizer
from easydel_like.hub import peft
from easydel_like.hub.files import ModelFiles
from easydel_like.models.adapter import Adaptation
from easydel_like.models.model import LanguageModel

NOTHING_TRAINED = Adaptation(ranks={}, scales={}, whole=frozenset(), tokens={})
MOST_RENAMED_TOKENS = 0.01  # as a share; models of one vocabulary often rename reserved tokens


@dataclasses.dataclass(frozen=True)
class FrozenModel:
    """A model of any family that runs as the trained one does, and gets no gradient."""

    key: str  # of the configuration, which names it
    files: ModelFiles
    source: ModelSource
    spec: ModelSpec
    trained_rows: int  # of the trained model's table, which may be padded to another size

    @classmethod
    def named(cls, key: str, name: str, trained: ModelSpec, bits: int | None) -> Self:
        """Reads a model's config.json, and lays it on the trained model's mesh."""
        files = ModelFiles(name).pinned()
        if files.find(peft.CONFIG):
            raise UserError(
                f"{key} is the adapter {files.name}. Merge it with `easydel-like export --merge`, "
                "and name the result."
            )
        model = files.model_config()
        model.loads_tower = trained.arch.tower is not None and not model.is_reward_model
        # Whether tokens go to the experts was chosen for the trained model's own.
        model.execution = dataclasses.replace(trained.model.config.execution, expert_parallel=False)
        spec = ModelSpec(
            LanguageModel(model, trained.model.dtype),
            trained.mesh,
            bits,
            adaptation=NOTHING_TRAINED,
        )
        return cls(key, files, ModelSource(model, files), spec, trained.arch.vocab_size)

    @classmethod
    def beside(cls, trained: ModelSpec, config: RunConfig, key: str, bits: int | None) -> Self:
        """Is `named` for the model in `key`, which is to read the trained model's batches."""
        model = cls.named(key, getattr(config, key), trained, bits)
        arch = model.spec.arch
        if arch.gives_score:
            raise UserError(f"{key} is a reward model. Name one that predicts tokens.")
        towers = filter(None, (trained.arch.tower, arch.tower))
        if len({(type(tower), tower.depth, tower.merge, tower.window) for tower in towers}) > 1:
            raise UserError(f"{key} cuts images otherwise. Name a model of the same family.")
        if arch.learned_positions and config.sequence_len > arch.learned_positions:
            raise UserError(
                f"sequence_len is {config.sequence_len}, but {key} has {arch.learned_positions} "
                "positions. Lower it."
            )
        return model

    def load(self) -> Weights:
        return weights.load(self.spec, self.source)

    def own_tokenizer(self) -> Tokenizer | None:
        return tokenizer_for(
            RunConfig(base_model=self.files.name), self.spec.model.config
        ).tokenizer

    def check_tokenizer(self, tokenizer: Tokenizer | None) -> None:
        """Refuses a model that reads other words in the run's token ids."""
        own = self.own_tokenizer()
        rows = self.spec.arch.vocab_size
        # Without a tokenizer, nothing shows that the rows which only one model has are padding.
        lacks_tokens = min(len(tokenizer or ()), self.trained_rows) > rows
        if lacks_tokens or ((own is None or tokenizer is None) and rows != self.trained_rows):
            raise UserError(
                f"{self.key} has a vocabulary of {rows:,}, and the trained model one of "
                f"{self.trained_rows:,}. Choose models with the same tokenizer, and add no tokens."
            )
        if own is None or tokenizer is None:
            return
        vocabulary = tokenizer.get_vocab().items()
        if len(vocabulary - own.get_vocab().items()) > MOST_RENAMED_TOKENS * len(vocabulary):
            raise UserError(
                f"{self.key} has another tokenizer than the trained model, so the same ids mean "
                "other tokens to it. Choose models with the same vocabulary."
            )
