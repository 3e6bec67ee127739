"""The supported versions of the W&B SDK. Reading from a server needs a newer SDK than capture and folders do."""

WANDB = "wandb>=0.28,<0.34"
FOR_SERVERS = "wandb>=0.32,<0.34"
