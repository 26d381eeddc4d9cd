"""The sampler against whole forward passes, which have no cache."""

import json
import re

import jax
import numpy as np
import pytest
from scipy.special import log_softmax
from typer.testing import CliRunner

import easydel_like
from easydel_core import LoraWeight, make_mesh
from easydel_like import LanguageModel, Sampling
from easydel_like.cli.commands import app
from easydel_like.sampling.programs import Programs, _with_whole_adapters
from easydel_like.sampling.sampler import Sampler, SamplerSize
from support import model_config, write_model, write_rows

RNG = np.random.default_rng(0)
PROMPTS = [RNG.integers(256, size=length).tolist() for length in (9, 1, 14, 3, 7)]
STOP_IDS = range(30)  # so that a random model's answers end at different lengths
HOT = Sampling(12, temperature=0.7)


def built(family, sizes=(1, 1, 1, 1), **execution):
    config = model_config(family, initializer_range=0.2)
    config.add_basic_configurations(**execution)
    model = LanguageModel(config)
    return model, model.init_params(mesh=make_mesh(sizes, jax.devices()[: np.prod(sizes)]))


def sampler_of(model, params, sampling=HOT, rows=None, **options):
    size = SamplerSize(len(PROMPTS), 14, samples=2, rows=rows)
    return Sampler.of(model, model.mesh_of(params), sampling, size, STOP_IDS, **options)


def whole_logits(model, params, completions):
    """Returns the logits before each token of each completion."""
    prompts = [prompt for prompt in PROMPTS for _ in range(2)]
    rows = [(a + b.ids + [0] * 26)[:26] for a, b in zip(prompts, completions, strict=True)]
    logits = np.asarray(model(rows, params=params).logits)
    return [
        own[len(prompt) - 1 :][: len(completion.ids)]
        for own, prompt, completion in zip(logits, prompts, completions, strict=True)
    ]


@pytest.fixture
def uncached():
    """Read back from the cache, a program with this many collectives can hang the CPU's devices."""
    before = jax.config.jax_persistent_cache_min_compile_time_secs
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 1e9)
    yield
    jax.config.update("jax_persistent_cache_min_compile_time_secs", before)


@pytest.mark.usefixtures("uncached")
@pytest.mark.parametrize(
    ("family", "sizes", "kernels"),
    [
        ("gemma3_text", (1, 2, 2, 2), "xla"),
        ("gpt2", (1, 1, 1, 1), "xla"),
        ("mixtral", (2, 2, 1, 1), "xla"),
        ("gemma2", (1, 1, 2, 1), "pallas"),
    ],
)
def test_rows_that_are_used_again_equal_a_whole_forward_pass(family, sizes, kernels):
    model, params = built(family, sizes, kernels=kernels)
    completions = sampler_of(model, params, rows=4)(params, PROMPTS)
    assert len({len(each.ids) for each in completions}) > 3
    for each, logits in zip(completions, whole_logits(model, params, completions), strict=True):
        expected = log_softmax(logits / 0.7, -1)[range(len(logits)), each.ids]
        np.testing.assert_allclose(each.log_probs, expected, atol=1e-4)
        assert not set(each.ids[:-1]) & set(STOP_IDS)
        assert each.has_stopped == (each.ids[-1] in STOP_IDS)
        assert each.has_stopped or len(each.ids) == 12


@pytest.fixture(scope="module")
def llama():
    return built("llama")


def test_samples_follow_the_seed_and_the_prompt_and_not_the_layout(llama):
    def ids(model, params, prompts, seed=(3, 1), **options):
        return [each.ids for each in sampler_of(model, params, **options)(params, prompts, seed)]

    at_once = ids(*llama, PROMPTS)
    assert len(set(map(tuple, at_once))) == 10
    backwards = ids(*built("llama", (1, 2, 1, 1)), PROMPTS[::-1], rows=4)
    assert [backwards[number ^ 1] for number in range(10)][::-1] == at_once
    assert ids(*llama, PROMPTS[2:3]) == at_once[4:6]
    assert ids(*llama, PROMPTS, seed=(3, 2)) != at_once
    assert len(set(map(tuple, ids(*llama, PROMPTS[:1] * 2)))) == 4


def test_each_prompt_is_prefilled_once_and_nothing_compiles_again(llama, monkeypatch):
    model, params = llama
    traced = []
    step = Programs._step
    monkeypatch.setattr(Programs, "_step", lambda *given: traced.append(1) or step(*given))
    sampler = sampler_of(model, params, Sampling(12, temperature=0.9), rows=4)
    prefill = sampler.programs.prefill
    prefilled = []

    def counting(params, cache, prompts):
        prefilled.append(int(prompts.mask.sum()))
        return prefill(params, cache, prompts)

    monkeypatch.setitem(vars(sampler.programs), "prefill", counting)
    sampler(params, PROMPTS)
    assert sum(prefilled) == sum(len(prompt) - 1 for prompt in PROMPTS)
    assert len(prefilled) > 3  # a prompt came in while another was still being answered
    sampler(params, PROMPTS[1:3], seed=[5])
    assert traced == [1]


def test_the_repetition_penalty_covers_the_prompt_and_the_answer(llama):
    model, params = llama
    completions = sampler_of(model, params, Sampling(12, repetition_penalty=1.7))(params, PROMPTS)
    for number, logits in enumerate(whole_logits(model, params, completions)):
        ids = completions[number].ids
        for place, scores in enumerate(logits.copy() for logits in logits):
            seen = list({*PROMPTS[number // 2], *ids[:place]})
            scores[seen] = np.minimum(scores[seen] / 1.7, scores[seen] * 1.7)
            assert scores.argmax() == ids[place]


def test_a_stop_text_ends_an_answer_at_the_token_that_completes_it(llama):
    def decode(ids):
        return "".join(f"<{token}>" for token in ids)

    model, params = llama
    free = max(sampler_of(model, params)(params, PROMPTS), key=lambda each: len(each.ids))
    stop = decode(free.ids[3:5])[2:-1]  # it starts and ends inside a token
    sampling = Sampling(12, temperature=0.7, stop=stop)
    stopped = sampler_of(model, params, sampling, decode_text=decode)(params, PROMPTS)
    assert (free.ids[:5], free.log_probs[:5], True) in stopped


def test_decoding_leaves_dora_off_in_a_layer_that_has_no_adapter():
    w, a, b = (RNG.normal(size=shape) for shape in ((2, 4, 4), (2, 4, 1), (2, 1, 4)))
    weight = LoraWeight(w, a, b, np.array([0.0, 2.0]), magnitude=np.ones((2, 4)))
    merged = jax.jit(lambda x: _with_whole_adapters(x, "float32").materialize())(weight)
    adapted = w[1] + 2 * a[1] @ b[1]
    expected = [w[0], adapted / np.linalg.norm(adapted, axis=0)]
    np.testing.assert_allclose(merged, expected, atol=1e-5)


def test_windowed_layers_keep_only_their_window():
    model = LanguageModel(model_config("gemma3_text"))  # two of its three layers see 5 tokens
    cache = jax.eval_shape(lambda: model.module.init_cache(1, 64))
    assert sum(x.size for x in jax.tree.leaves(cache)) == (5 + 64 + 5) * 2 * 2 * 16


def test_decoding_gathers_no_weight():
    model = LanguageModel(model_config(hidden_size=128, intermediate_size=256))
    params = model.init_params(mesh=make_mesh((1, 4, 1, 1), jax.devices()[:4]))
    text = sampler_of(model, params, rows=4).compile(params).decode.as_text()
    moved = re.findall(r"= \(?\w+\[([\d,]+)\].* (?:all-gather|all-to-all|all-reduce)\(", text)
    assert 0 < max(np.prod(eval(f"[{shape}]")) for shape in moved) <= 4 * 264


def test_a_file_of_prompts_is_answered_as_jsonl(tmp_path):
    base = str(write_model(tmp_path / "base", num_hidden_layers=1))
    chat = [{"role": "user", "content": "Two?"}, {"role": "assistant", "content": "2"}]
    path = write_rows(tmp_path / "rows.jsonl", [{"prompt": "One?", "text": 1}, {"messages": chat}])
    arguments = ["generate", base, "--prompts", path, "--max-new-tokens", "5"]
    arguments += ["-o", str(tmp_path / "answers.jsonl")]
    CliRunner().invoke(app, arguments, catch_exceptions=False)
    first, second = map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines())
    expected = easydel_like.generate(base, ["One?", "Two?"], max_new_tokens=5)
    assert [first["text"], second["text"]] == expected
    assert (first["prompt"], first["input_text"], second["messages"]) == ("One?", 1, chat)
    with pytest.raises(easydel_like.UserError, match="exists"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)
