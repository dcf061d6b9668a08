"""The schedules of the kernels that several families of operators share."""
