"""Pallas kernels, each beside a plain `jax.numpy` reference that has the same interface.

A reference is what its kernel is tested against, and what runs on a CPU or a GPU.

    Job         Pallas                  Reference
    attention   flash, splash           blockwise
    loss        fused_loss              logits
    experts     grouped_matmul.pallas   grouped_matmul.plain
"""
