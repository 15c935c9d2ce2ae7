"""`torch.ops.tensorweld`: the C table's fused operators, with their definitions in PyTorch."""
