"""GGUF variants, made by llama.cpp's converter and tools."""
