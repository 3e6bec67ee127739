"""The versions of the W&B SDK that are supported. Reading from a server needs a newer one than the rest."""

WANDB = "wandb>=0.28,<0.34"
FOR_SERVERS = "wandb>=0.32,<0.34"
