"""Operations that order elements."""

__all__: list[str] = []
