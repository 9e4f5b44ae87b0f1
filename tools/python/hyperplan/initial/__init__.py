"""How a model initialises its weights, recorded so that hp-run can do the same for each shard."""
