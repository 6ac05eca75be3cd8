"""ShardedAdamW in place of DDP, in the trainer that each module is named for, and imports."""
