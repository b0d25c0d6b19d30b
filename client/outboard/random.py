"""Random numbers, drawn on the device."""
