"""Training steps that cost what the touched rows of a table cost."""
