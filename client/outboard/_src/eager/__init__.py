"""Operations outside a function: each runs at once, on tensors that the server holds."""
