"""The checks that `outboard doctor` makes on a box. Each says what to do about what it finds."""
