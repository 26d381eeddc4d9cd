"""The special tokens of an entry's tokenizer and template: which end a turn, and which stray."""

import re
from functools import cached_property

from easydel_core.errors import UserError
from easydel_like.config import DatasetSpec, RunConfig
from easydel_like.data.chat.reasoning import KNOWN_TAGS
from easydel_like.data.chat.renderer import TemplateFault
from easydel_like.data.chat.template import Template
from easydel_like.data.matching import any_of
from easydel_like.data.tokenizer import Tokenizer


class Vocabulary:
    """An entry's tokenizer and chat template. Rows of token ids need neither, so both are lazy."""

    def __init__(self, spec: DatasetSpec, config: RunConfig, tokenizer: Tokenizer | None) -> None:
        self._spec = spec
        self._config = config
        self._tokenizer = tokenizer

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise UserError(
                f"{self._spec.path or 'The data'} holds text, and {self._config.base_model} has no "
                "tokenizer. Set tokenizer_config, or give rows of input_ids."
            )
        return self._tokenizer

    @cached_property
    def template(self) -> Template:
        return Template(self.tokenizer, self._config.eot_tokens, self._config.chat_template_date)

    @cached_property
    def endings(self) -> tuple[str, ...]:
        """The tokens after which a text needs no EOS."""
        return tuple(filter(None, {self.tokenizer.eos_token, *self._turn_terminators}))

    def encode(self, text: str) -> list[int]:
        """Returns the ids of a text, with no BOS or EOS added."""
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def terminator_ids(self) -> set[int]:
        """Returns the ids that may end an example or a turn, and after which no answer goes on."""
        if self._tokenizer is None:
            return set()
        tokens = {self.tokenizer.eos_token, *self._config.eot_tokens}
        if self.tokenizer.chat_template and self._turn_terminators:
            of_template = self._turn_terminators | self.template.call_terminators
            tokens |= of_template - self.template.inner_tokens
        return {self._id_of(token) for token in tokens if token}

    def special_token_in(self, text: str) -> str | None:
        """Returns the first special token that a text spells out, the tags of reasoning aside."""
        found = self._special_token.search(text)
        return found[0] if found else None

    def stray_token_in(self, text: str) -> str | None:
        """As `special_token_in`, for plain text, which may bring its ends or be a rendered chat."""
        inside = text.removeprefix(self.tokenizer.bos_token or "").rstrip()
        for ending in self.endings:
            inside = inside.removesuffix(ending)
        token = self.special_token_in(inside)
        is_rendered_chat = token and self._answer_header and self._answer_header in text
        return None if is_rendered_chat else token

    @cached_property
    def _special_token(self) -> re.Pattern[str]:
        if self.tokenizer.split_special_tokens:
            return any_of([])
        tags = "".join(tags.opening + tags.closing for tags in KNOWN_TAGS)
        added = self.tokenizer.added_tokens_decoder.values()
        special = [token.content for token in added if token.special]
        return any_of(token for token in special if token.strip() and token not in tags)

    @cached_property
    def _answer_header(self) -> str:
        if not self.tokenizer.chat_template:
            return ""
        try:
            return self.template.headers({}).after_question.common.strip()
        except TemplateFault:
            return ""

    @cached_property
    def _turn_terminators(self) -> set[str]:
        if not self.tokenizer.chat_template:
            return set(self._config.eot_tokens)
        try:
            return self.template.terminators
        except TemplateFault:  # text needs no working template; a chat reports this with its row
            return set()

    def _id_of(self, token: str) -> int:
        return self.tokenizer.get_added_vocab().get(token) or self.encode(token)[-1]
