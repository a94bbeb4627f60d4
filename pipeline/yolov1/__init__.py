"""The paper: networks, the grid, losses, model files and Darknet import."""
