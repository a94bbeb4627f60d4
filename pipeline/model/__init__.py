"""Networks, the grid, losses, model files and the engines that run them."""
