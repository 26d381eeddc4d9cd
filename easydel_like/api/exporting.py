"""`export`: a stored model as PEFT or Hugging Face files."""

import dataclasses
import os
from typing import Any

from easydel_core.errors import UserError
from easydel_like.api.uploading import check_upload, upload_result
from easydel_like.io.paths import as_path
from easydel_like.outputs import exporting, storage
from easydel_like.outputs.destination import exporting_to
from easydel_like.outputs.opening import open_model
from easydel_like.runtime import hosts
from easydel_like.runtime.memory import releasing_arrays

OTHER_BASE_REMEDY = (
    "Give the original with --base-model, or merge into this one with --allow-other-base."
)


@releasing_arrays()
def export(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    merge: bool = False,
    overwrite_output_dir: bool = False,
    allow_other_base: bool = False,
    **keys: Any,
) -> None:
    """Writes a checkpoint or an adapter as a PEFT adapter or a Hugging Face model.

    Args:
      source: A checkpoint, an adapter, a model, or a run's output folder.
      out: The folder to write.
      merge: Whether to merge the adapter into its base, and write the whole model.
      overwrite_output_dir: Whether to replace an earlier export in `out`.
      allow_other_base: Whether to merge into other weights than the adapter was trained on.
      **keys: Keys of the run configuration, such as `export_dtype`, `base_model` and
        `hub_model_id`.

    Example:
      >>> easydel_like.export("model-out/checkpoint-1", "exported", merge=True)
    """
    merge = bool(keys.pop("merge_lora", False)) or merge
    folder = as_path(out)
    hosts.start_runtime()
    opened = open_model(source, **keys)
    assembly = opened.assembly
    if assembly.exports_adapter(merge=merge) and "export_dtype" in keys:
        raise UserError(
            "An adapter is always written in float32. Add --merge, or leave the dtype out."
        )
    if assembly.trained_on:
        trained_on = assembly.trained_on._replace(
            is_binding=not allow_other_base, remedy=OTHER_BASE_REMEDY
        )
        assembly = dataclasses.replace(assembly, trained_on=trained_on)

    check_upload(assembly.config, folder)
    files = hosts.together(lambda: assembly.files)
    with exporting_to(folder, assembly.config, files, None, overwrite=overwrite_output_dir):
        storage.probe(folder)
        weights = exporting.load_for_export(assembly, opened.trained)
        exporting.export(
            assembly, weights, folder, merge=merge, step=opened.step, objective=opened.objective
        )
    exporting.announce_saved(assembly, folder, merge=merge)
    upload_result(assembly.config, folder)
