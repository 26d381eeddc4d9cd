"""Opens a checkpoint on one device, which compiles the least."""

from typing import NamedTuple

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from easydel_core.mesh import make_mesh
from easydel_like.hub.files import ModelFiles
from easydel_like.hub.tensors import model_tensors
from easydel_like.hub.weights import StoredWeights
from easydel_like.models.model import LanguageModel
from easydel_like.models.parameters import shardings_of


class Opened(NamedTuple):
    model: LanguageModel
    params: dict

    def logits(self, ids):
        return np.asarray(self.model(ids, params=self.params).logits)


def open_on_one_device(folder):
    files = ModelFiles(folder)
    config = files.model_config()
    source = StoredWeights(config, model_tensors(files), files.name)
    mesh = make_mesh((1, 1, 1, 1), jax.devices()[:1])
    weights = {}
    for path, parameter in source.parameters.items():
        pieces = [np.asarray(source.piece(path, layer, mesh)) for layer in parameter.layers]
        weights[path] = np.stack(pieces).reshape(parameter.shape).astype(np.float32)
    weights = jax.device_put(weights, shardings_of(weights, source.parameters, mesh))
    return Opened(LanguageModel(config), unflatten_dict(weights, sep="/"))
