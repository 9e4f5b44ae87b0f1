"""The command lines. They import PyTorch only once their arguments are good."""
