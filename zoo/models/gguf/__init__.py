"""What a GGUF file says about a language model, and llama.cpp to run one. None of it needs torch."""
