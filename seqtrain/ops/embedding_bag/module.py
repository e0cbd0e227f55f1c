"""`torch.nn.EmbeddingBag` on seqtrain's kernels."""

from torch import Tensor, nn

from seqtrain.ops.embedding_bag.function import embedding_bag


class EmbeddingBag(nn.EmbeddingBag):
    """`embedding_bag` as a module. Its constructor, `from_pretrained` and state dict are torch's own."""

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        return embedding_bag(
            input,
            self.weight,
            offsets,
            max_norm=self.max_norm,
            norm_type=self.norm_type,
            scale_grad_by_freq=self.scale_grad_by_freq,
            mode=self.mode,
            sparse=self.sparse,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )
