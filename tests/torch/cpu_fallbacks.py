"""The operators that OpInfo's samples send to the CPU, for one minor version of PyTorch."""

LISTED_FOR = "2.16."
ON_THE_CPU = {
    "aten._upsample_inter_area2d.out",
    "aten.exp.default",
    "aten.index.Tensor",
    "aten.log.default",
    "aten.masked_select.default",
    "aten.repeat_interleave.Tensor",
}
