"""The operators that OpInfo's samples send to the CPU, for one minor version of PyTorch."""

LISTED_FOR = "2.16."
ON_THE_CPU = {
    "aten._cdist_backward.default",
    "aten._embedding_bag.default",
    "aten._embedding_bag_backward.default",
    "aten._pdist_backward.default",
    "aten._scaled_dot_product_flash_attention_for_cpu_backward.default",
    "aten._upsample_bilinear2d_aa_backward.grad_input",
    "aten._upsample_inter_area2d.out",
    "aten.addmv.out",
    "aten.embedding_renorm_.default",
    "aten.exp.default",
    "aten.grid_sampler_2d_backward.default",
    "aten.grid_sampler_3d_backward.default",
    "aten.hardshrink_backward.grad_input",
    "aten.index.Tensor",
    "aten.log.default",
    "aten.masked_select.default",
    "aten.repeat_interleave.Tensor",
    "aten.replication_pad1d_backward.grad_input",
    "aten.replication_pad2d_backward.default",
}
