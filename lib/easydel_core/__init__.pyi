from .errors import UserError as UserError
from .flax_lora import with_lora as with_lora
from .lora import LoraWeight as LoraWeight
from .lora import materialize as materialize
from .lora import merge as merge
from .lora import split as split
from .lora_targets import rapture as rapture
from .loss import (
    compute_weighted_cross_entropy_and_accuracy as compute_weighted_cross_entropy_and_accuracy,
)
from .mesh import make_mesh as make_mesh
from .optimizers import clip_like_pytorch as clip_like_pytorch
from .optimizers import decoupled_step as decoupled_step
from .optimizers import record_lion_cosine as record_lion_cosine
from .optimizers import record_steps as record_steps
from .optimizers import recorded_metrics as recorded_metrics
from .optimizers import scale_by_adafactor as scale_by_adafactor
from .optimizers import scale_each as scale_each
from .optimizers import selective as selective
from .optimizers import skip_non_finite as skip_non_finite
from .projection import linear as linear
from .quantization import QuantizedWeight as QuantizedWeight
from .quantization import quantize as quantize
from .schedules import make_schedule as make_schedule
from .sparsity import keep_zeros as keep_zeros
