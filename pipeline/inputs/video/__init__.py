"""Videos, whose sampled frames are images. Importing this does not import PyAV."""
