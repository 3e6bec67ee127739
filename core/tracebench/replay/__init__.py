"""Run sealed decisions again, compare the answers, and sign the verdict."""
