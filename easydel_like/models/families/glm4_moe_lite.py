"""GLM-4.7-Flash: DeepSeek-V3's layers, with a list that says which have experts."""

from typing import ClassVar

from easydel_core.errors import UserError
from easydel_like.models.config import register_family
from easydel_like.models.families.deepseek_v3 import DeepseekV3Config


@register_family
class Glm4MoeLiteConfig(DeepseekV3Config):
    """The config of checkpoints whose `model_type` is `glm4_moe_lite`."""

    model_type = "glm4_moe_lite"
    torch_class = "Glm4MoeLiteForCausalLM"
    defaults: ClassVar = DeepseekV3Config.defaults | {
        "vocab_size": 154880,
        "hidden_size": 2048,
        "intermediate_size": 10240,
        "num_hidden_layers": 47,
        "num_attention_heads": 20,
        "num_key_value_heads": 20,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "moe_intermediate_size": 1536,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.8,
        "first_k_dense_replace": 1,
        "mlp_layer_types": None,
    }

    def sparse_layers(self) -> list[bool]:
        kinds = self.mlp_layer_types
        if kinds is None:
            return super().sparse_layers()
        if len(kinds) != self.num_hidden_layers or not set(kinds) <= {"dense", "sparse"}:
            raise UserError(
                f"mlp_layer_types is {kinds}. Give 'dense' or 'sparse' for each of the "
                f"{self.num_hidden_layers} layers."
            )
        return [kind == "sparse" for kind in kinds]
