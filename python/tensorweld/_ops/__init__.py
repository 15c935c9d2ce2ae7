"""`torch.ops.tensorweld`."""
