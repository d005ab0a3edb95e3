"""GLM-5 and its successors: DeepSeek-V3.2 with interleaved RoPE in the indexer, which several layers may share."""

from pydantic import PositiveFloat, PositiveInt

from pd.models.deepseek import DeepseekV32Config


class GlmConfig(DeepseekV32Config):
    """GLM-5, which differs from DeepSeek-V3.2 only in these defaults."""

    max_position_embeddings: PositiveInt = 202_752
    rms_norm_eps: PositiveFloat = 1e-5
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    indexer_rope_interleave: bool = True
