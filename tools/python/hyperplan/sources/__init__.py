"""Where hp-export gets a model and its batch from."""
