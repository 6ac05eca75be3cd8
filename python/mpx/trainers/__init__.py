"""Adapters that replace DDP with ShardedAdamW. Each module imports the trainer it is named for."""
