"""Makes PyTorch know the device. All that uses its experimental interfaces for that lies here."""
