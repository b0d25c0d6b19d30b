"""Who pays for each byte: budgets, the charges on them, and the accounts of users."""
