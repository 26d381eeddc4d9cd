"""A stored model, loaded, for tests that call it directly."""

from types import SimpleNamespace

from easydel_like.outputs.opening import open_model


def load_model(folder, **keys):
    opened = open_model(folder, **keys)
    return SimpleNamespace(
        model=opened.assembly.spec.model,
        params=opened.load().params,
        tokenizer=opened.assembly.assets.tokenizer,
        assets=opened.assembly.assets,
    )
