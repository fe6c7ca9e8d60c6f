"""What a model needs of memory, layer by layer, and how its layers are best spread over devices."""
