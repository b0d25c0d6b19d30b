"""Where a step's time and memory go. protos/outboard/v1/profile.proto describes the record."""
